//! Finding the driver, decoding its errors, and listing its GPUs.

use std::ffi::{CStr, c_char};
use std::ptr;

use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute as Attribute, CUresult};
use serde::{Deserialize, Serialize};

use super::abi::STAND_IN_NAME;
use crate::error::{Error, Result};

/// The version that our PTX and the stream memory operations need.
const OLDEST_DRIVER: i32 = 12_000;
/// The kernels rely on the memory model that came with Volta.
const OLDEST_ARCHITECTURE: i32 = 7;

/// What the driver says about a GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuInfo {
    /// Its number among the GPUs that this process sees.
    pub index: usize,
    /// Its product name.
    pub name: String,
    /// Its identity, the same in every process.
    pub uuid: String,
    /// Its PCI address, as sysfs spells it.
    pub pci_address: String,
    /// The size of its memory.
    pub memory_bytes: usize,
    /// The size of its L2 cache.
    pub cache_bytes: usize,
    /// How many multiprocessors it has.
    pub multiprocessors: usize,
    /// The CUDA version that the driver implements.
    pub cuda_version: String,
    /// Whether this process shares it through MPS; drivers before CUDA 12.3 do not say.
    pub mps: Option<bool>,
}

#[inline]
pub(crate) fn check(call: &str, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(describe(call, status)),
    }
}

#[cold]
fn describe(call: &str, status: CUresult) -> Error {
    let text = |get: unsafe fn(CUresult, *mut *const c_char) -> CUresult| {
        let mut text = ptr::null();
        // SAFETY: the driver stores a static C string, or leaves null for a code it does not know.
        unsafe {
            get(status, &mut text);
            if text.is_null() {
                format!("error {}", status as u32)
            } else {
                CStr::from_ptr(text).to_string_lossy().into()
            }
        }
    };
    Error::Failed(format!("{call} failed with {} ({})", text(sys::cuGetErrorName), text(sys::cuGetErrorString)))
}

/// Loads the driver and returns its version, or says what is missing.
fn load() -> Result<i32> {
    let missing = |what: &str| Error::Unavailable(what.into());
    // SAFETY: loading the vendor's library runs its initialisers, which have no preconditions.
    if !unsafe { sys::is_culib_present() } {
        return Err(missing("no CUDA driver: libcuda.so.1 cannot be loaded, and device buffers need it"));
    }
    // SAFETY: the library is present, and every version of it has this call.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            return Err(missing("no CUDA driver: the libcuda on the library path is the toolkit's stub"));
        }
        CUresult::CUDA_ERROR_NO_DEVICE => {
            return Err(missing("no GPU: the CUDA driver is installed but sees none (check CUDA_VISIBLE_DEVICES)"));
        }
        status => check("cuInit", status).map_err(|error| error.cannot("start the CUDA driver"))?,
    }
    let mut version = 0;
    // SAFETY: the pointer is to a local.
    unsafe { cu!(cuDriverGetVersion(&mut version))? };
    if version < OLDEST_DRIVER {
        let (found, needed) = (version_text(version), version_text(OLDEST_DRIVER));
        return Err(missing(&format!("the driver implements CUDA {found}, and {needed} or later is needed")));
    }
    Ok(version)
}

fn version_text(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

pub(super) fn device(index: usize) -> Result<CUdevice> {
    let mut device = 0;
    // SAFETY: the pointer is to a local.
    unsafe { cu!(cuDeviceGet(&mut device, index as i32))? };
    Ok(device)
}

pub(super) fn attribute(device: CUdevice, attribute: Attribute) -> Result<i32> {
    let mut value = 0;
    // SAFETY: the pointer is to a local.
    unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, device))? };
    Ok(value)
}

impl GpuInfo {
    /// Whether an adapter may reach its memory at all. GeForce cards and most vGPUs say no.
    pub fn supports_rdma(&self) -> bool {
        self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0
    }

    /// Whether it is joined to the CPU as in Grace Hopper, and not by PCIe.
    pub fn is_coherent(&self) -> bool {
        self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES) != 0
    }

    /// The GPUs that this process sees: at least one, or an error that says what is missing.
    pub fn visible() -> Result<Vec<Self>> {
        let version = load()?;
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuDeviceGetCount(&mut count))? };
        if count < 1 {
            return Err(Error::Unavailable("no GPU: the CUDA driver is installed but lists none".into()));
        }
        (0..count as usize).map(|index| Self::query(index, version)).collect()
    }

    /// Whether there is a driver that does not start, for another reason than that it has no GPU.
    pub fn driver_fails() -> bool {
        use CUresult::{CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY, CUDA_SUCCESS};
        // SAFETY: as in `load`.
        unsafe {
            sys::is_culib_present()
                && !matches!(sys::cuInit(0), CUDA_SUCCESS | CUDA_ERROR_NO_DEVICE | CUDA_ERROR_STUB_LIBRARY)
        }
    }

    fn query(index: usize, version: i32) -> Result<Self> {
        let device = device(index)?;
        let (mut name, mut pci_address, mut memory_bytes) = ([0_u8; 256], [0_u8; 32], 0);
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: the pointers are to locals, of the lengths given.
        unsafe {
            cu!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            cu!(cuDeviceGetPCIBusId(pci_address.as_mut_ptr().cast(), 31, device))?;
            cu!(cuDeviceGetUuid_v2(&mut uuid, device))?;
            cu!(cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
        }
        let text = |bytes: &[u8]| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned();
        let hex = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid.bytes)));
        Ok(Self {
            index,
            name: text(&name),
            uuid: ["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"),
            pci_address: text(&pci_address).to_lowercase(),
            memory_bytes,
            cache_bytes: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
            multiprocessors: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            cuda_version: version_text(version),
            mps: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED).ok().map(|enabled| enabled != 0),
        })
    }

    /// Fails if our kernels need a newer GPU.
    pub fn require_supported(&self) -> Result<()> {
        let major = attribute(device(self.index)?, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        if major < OLDEST_ARCHITECTURE {
            return Err(Error::Unavailable(format!(
                "it has compute capability {major}.x, and {OLDEST_ARCHITECTURE}.0 or later is needed"
            )));
        }
        Ok(())
    }

    /// 0 for one that the driver does not know.
    pub(crate) fn attribute(&self, name: Attribute) -> i32 {
        device(self.index).and_then(|device| attribute(device, name)).unwrap_or(0)
    }

    /// Whether this is the emulated device of the tests.
    pub fn is_stand_in(&self) -> bool {
        self.name.starts_with(STAND_IN_NAME)
    }

    /// How the driver ranks the link to the GPU named `uuid`, 0 being the best, if this process sees that one.
    pub fn link_rank(&self, uuid: &str) -> Option<i32> {
        let other = Self::named(uuid).ok()?.filter(|_| uuid != self.uuid)?;
        let (mut rank, attribute) = (0, sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK);
        let (ours, theirs) = (device(self.index).ok()?, device(other.index).ok()?);
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuDeviceGetP2PAttribute(&mut rank, attribute, ours, theirs)) }.ok().map(|()| rank)
    }

    /// Whether this GPU can reach the memory of the one named `uuid`. One that this process does
    /// not see cannot be asked about, and counts as out of reach.
    pub fn reaches(&self, uuid: &str) -> Result<bool> {
        if uuid == self.uuid {
            return Ok(true);
        }
        Self::named(uuid)?.map_or(Ok(false), |other| self.has_peer(&other))
    }

    fn named(uuid: &str) -> Result<Option<Self>> {
        Ok(Self::visible()?.into_iter().find(|gpu| gpu.uuid == uuid))
    }

    /// Whether it can reach the memory of another GPU.
    pub fn has_peer(&self, other: &Self) -> Result<bool> {
        let mut reaches = 0;
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuDeviceCanAccessPeer(&mut reaches, device(self.index)?, device(other.index)?))? };
        Ok(reaches != 0)
    }
}
