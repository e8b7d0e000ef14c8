//! The emulated verbs calls that list and query the HCAs.

use std::ffi::c_char;
use std::os::unix::ffi::OsStrExt;

use ferrybench_bindings::verbs::abi::*;

use super::network::Hca;
use super::{handles, leak};
use crate::config::peripherals::{PeripheralFault, has_fault, hca_directory, raise_port_errors};

pub(super) const MAX_MESSAGE_BYTES: u32 = 700_000;
const GID_TABLE_LEN: i32 = 8;
/// The length of the P_Key table. The entries after those of the configuration are empty.
pub(super) const PKEY_TABLE_LEN: u16 = 128;

/// An emulated device. It starts with the `ibv_device` that the program sees, so that pointers can be cast between the
/// two.
#[repr(C)]
struct Device {
    public: ibv_device,
    hca: Hca,
}

impl Hca {
    /// Returns the HCA that `context` was opened on.
    ///
    /// # Safety
    /// `context` must come from this library's `ibv_open_device`.
    pub(super) unsafe fn from_context(context: *mut ibv_context) -> Self {
        handles::require_live(context);
        // SAFETY: the caller guarantees the context, and neither contexts nor devices are ever freed.
        unsafe { (*(*context).device.cast::<Device>()).hca }
    }

    /// Returns an entry of the P_Key table.
    pub(super) fn pkey(self, index: u16) -> u16 {
        self.config.pkeys.get(usize::from(index)).copied().unwrap_or(0)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: &mut i32) -> *mut *mut ibv_device {
    let device = |hca: Hca| {
        let (mut public, name, path) = (ibv_device::default(), hca.config.name, hca_directory(hca.config));
        public.name[..name.len()].copy_from_slice(name.as_bytes());
        public.ibdev_path[..path.as_os_str().len()].copy_from_slice(path.as_os_str().as_bytes());
        leak(Device { public, hca }).cast::<ibv_device>()
    };
    raise_port_errors();
    let mut devices: Vec<_> = Hca::all().map(device).collect();
    // The order of the real list is that of a directory in sysfs, and need not be the same on two nodes.
    fastrand::shuffle(&mut devices);
    *count = devices.len() as i32;
    devices.push(std::ptr::null_mut());
    devices.leak().as_mut_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(_list: usize) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_close_device(context: *mut ibv_context) -> i32 {
    handles::destroy(context, "a context must outlive its PDs and CQs")
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(context: *mut ibv_context, port: u8, attributes: &mut ibv_port_attr) -> i32 {
    // SAFETY: the caller passes a context from this library's `ibv_open_device`.
    let hca = unsafe { Hca::from_context(context) };
    if port != 1 {
        return libc::EINVAL;
    }
    *attributes = ibv_port_attr {
        state: if hca.config.is_down || has_fault(PeripheralFault::PortsDown) { 1 } else { IBV_PORT_ACTIVE },
        active_mtu: hca.mtu(),
        gid_tbl_len: GID_TABLE_LEN,
        pkey_tbl_len: PKEY_TABLE_LEN,
        max_msg_sz: MAX_MESSAGE_BYTES,
        lid: hca.lid(),
        // Every subnet manager has the same LID, so that it does not tell separate fabrics apart.
        sm_lid: (!hca.is_roce).into(),
        link_layer: if hca.is_roce { IBV_LINK_LAYER_ETHERNET } else { IBV_LINK_LAYER_INFINIBAND } as u8,
        flags: if hca.config.requires_grh { IBV_QPF_GRH_REQUIRED as u8 } else { 0 },
        ..Default::default()
    };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid(context: *mut ibv_context, port: u8, index: i32, gid: &mut [u64; 2]) -> i32 {
    if port != 1 || !(0..GID_TABLE_LEN).contains(&index) {
        return -1;
    }
    // SAFETY: the caller passes a context from this library's `ibv_open_device`.
    let hca = unsafe { Hca::from_context(context) };
    // An unused InfiniBand entry has the subnet prefix.
    let prefix = hca.gid(0).filter(|_| !hca.is_roce).map_or(0, |first| first[0]);
    *gid = hca.gid(index as u8).unwrap_or([prefix, 0]);
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_pkey(context: *mut ibv_context, port: u8, index: i32, key: &mut u16) -> i32 {
    if port != 1 || !(0..PKEY_TABLE_LEN.into()).contains(&index) {
        return -1;
    }
    // SAFETY: the caller passes a context from this library's `ibv_open_device`.
    *key = unsafe { Hca::from_context(context) }.pkey(index as u16).to_be();
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_wc_status_str(_status: u32) -> *const c_char {
    c"emulated".as_ptr()
}
