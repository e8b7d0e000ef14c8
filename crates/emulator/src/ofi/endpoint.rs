//! The emulated endpoints: their bindings, options and addresses.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};

use ferrybench_bindings::ofi::abi::*;

use super::config::{CudaSupport, OfiFault, OfiProvider, config};
use super::data_path::{self, Queues};
use super::info::Nic;
use super::objects::{self, AddressVector, Class, CompletionQueue, Domain, Lifetime, Object, leak, new_fid, state};
use super::wire::Wire;
use crate::contract::check_contract;

/// The state of an endpoint, which has one peer.
pub(super) struct Endpoint {
    pub(super) nic: Nic,
    /// The address, which is also the name of the socket. It starts with the index of the NIC.
    name: String,
    address_vector: Option<&'static AddressVector>,
    has_completion_queue: bool,
    /// The sockets, while the endpoint is enabled.
    pub(super) wire: Option<Wire>,
    pub(super) queues: Queues,
}

impl Endpoint {
    /// # Safety
    /// `object` must be an endpoint of this library.
    pub(super) unsafe fn of(object: *mut fid) -> &'static RefCell<Self> {
        // SAFETY: the caller guarantees the type.
        unsafe { state::<fid_ep, _>(object.cast()) }
    }

    /// Returns the address of the peer, once it is in the address vector.
    pub(super) fn peer(&self) -> Option<String> {
        self.address_vector?.borrow().first().cloned()
    }

    pub(super) fn reaches_peer(&self) -> bool {
        match config().fault.filter(|_| self.nic.provider != OfiProvider::Tcp) {
            Some(OfiFault::FirstNicUnreachable) => {
                self.nic.index > 0 && self.peer().is_some_and(|name| !name.starts_with('0'))
            }
            fault => fault != Some(OfiFault::Unreachable),
        }
    }
}

/// # Safety
/// `object` must be an endpoint of this library.
pub(super) unsafe fn is_enabled(object: *mut fid) -> bool {
    // SAFETY: the caller guarantees the type.
    unsafe { Endpoint::of(object) }.borrow().wire.is_some()
}

/// Returns a name that no other endpoint has, in any process.
fn new_name(nic_index: u8) -> String {
    // fastrand seeds itself from the clock, so it can give the same number to ranks that leave a barrier together.
    format!("{nic_index}-{:x}", getrandom::u64().expect("random bytes"))
}

pub(super) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    result: *mut *mut fid_ep,
    _: *mut c_void,
) -> c_int {
    // SAFETY: the caller passes a domain and a result of `fi_getinfo`.
    let (nic, domain_nic, parent) =
        unsafe { (Nic::of(info), state::<_, Domain>(domain).nic, Lifetime::of(domain.cast())) };
    check_contract(nic == domain_nic, "an endpoint's fi_info must describe its domain");
    let ops = fi_ops { size: 0, close: Some(close), bind: Some(bind), control: Some(enable) };
    let header = fid_ep {
        fid: new_fid(Class::Endpoint, ops, Some(parent)),
        ops: leak(fi_ops_ep { setopt: Some(set_option), ..Default::default() }),
        cm: leak(fi_ops_cm { getname: Some(get_name), ..Default::default() }),
        tagged: leak(fi_ops_tagged {
            recv: Some(data_path::receive),
            send: Some(data_path::send),
            inject: Some(data_path::inject),
            ..Default::default()
        }),
        ..Default::default()
    };
    let (name, queues) = (new_name(nic.index), Queues::default());
    let endpoint = Endpoint { nic, name, address_vector: None, has_completion_queue: false, wire: None, queues };
    // SAFETY: the caller passes a place for the result.
    unsafe { Object::create(result, header, RefCell::new(endpoint)) }
}

unsafe extern "C" fn bind(object: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the caller passes an endpoint, and an object whose class gives its type.
    unsafe {
        check_contract(!is_enabled(object), "objects must be bound to an endpoint before it is enabled");
        let endpoint = Endpoint::of(object);
        if (*other).fclass == Class::AddressVector as usize {
            endpoint.borrow_mut().address_vector = Some(state::<fid_av, _>(other.cast()));
        } else {
            let is_queue = (*other).fclass == Class::CompletionQueue as usize && flags == FI_SEND | FI_RECV;
            check_contract(is_queue, "only one completion queue for both directions is emulated");
            state::<fid_cq, CompletionQueue>(other.cast()).set(Some(endpoint));
            endpoint.borrow_mut().has_completion_queue = true;
        }
        Lifetime::of(object).uses(Lifetime::of(other));
    }
    0
}

unsafe extern "C" fn set_option(
    object: *mut fid,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the caller passes an endpoint.
    let endpoint = unsafe { Endpoint::of(object) }.borrow();
    check_contract(level == FI_OPT_ENDPOINT && endpoint.wire.is_none(), "options must be set before fi_enable");
    match (endpoint.nic.provider, name, len) {
        (OfiProvider::Efa, FI_OPT_SHARED_MEMORY_PERMITTED, 1)
            if config().fault != Some(OfiFault::NoSharedMemoryOption) =>
        {
            0
        }
        (OfiProvider::Efa, FI_OPT_FI_HMEM_P2P, 4) => {
            // SAFETY: the value has the size of an `int`.
            let is_required = unsafe { *value.cast::<c_int>() } == FI_HMEM_P2P_REQUIRED;
            if is_required && config().cuda == CudaSupport::WithoutP2p { -FI_EOPNOTSUPP } else { 0 }
        }
        _ => -libc::ENOPROTOOPT,
    }
}

unsafe extern "C" fn enable(object: *mut fid, command: c_int, _: *mut c_void) -> c_int {
    // SAFETY: the caller passes an endpoint.
    let mut endpoint = unsafe { Endpoint::of(object) }.borrow_mut();
    if command != FI_ENABLE || endpoint.address_vector.is_none() || !endpoint.has_completion_queue {
        return -libc::EINVAL;
    }
    endpoint.wire = Some(Wire::listen(&endpoint.name));
    0
}

unsafe extern "C" fn get_name(object: *mut fid, address: *mut u8, len: *mut usize) -> c_int {
    // SAFETY: the caller passes an endpoint, and a buffer of `len` bytes.
    unsafe {
        check_contract(is_enabled(object), "an endpoint has an address only once it is enabled");
        let name = format!("{}\0", Endpoint::of(object).borrow().name);
        check_contract(len.replace(name.len()) >= name.len(), "the buffer must hold the address");
        address.copy_from(name.as_ptr(), name.len());
    }
    0
}

/// Closes an endpoint, and discards its outstanding operations with whatever they have not sent.
unsafe extern "C" fn close(object: *mut fid) -> c_int {
    // SAFETY: the caller passes an endpoint.
    unsafe {
        let mut endpoint = Endpoint::of(object).borrow_mut();
        (endpoint.wire, endpoint.queues) = (None, Queues::default());
        objects::close(object)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_with_the_same_seed_get_different_names() {
        let [first, second] = [(); 2].map(|()| {
            fastrand::seed(1);
            new_name(0)
        });
        assert_ne!(first, second);
    }
}
