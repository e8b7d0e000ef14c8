//! GDRCopy, loaded at run time: the CPU's own loads and stores, through a mapping of device memory.
//!
//! The library is not thread-safe, and these handles are not `Send`.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_ulong, c_void};
use std::path::Path;
use std::rc::Rc;
use std::{io, ptr};

use libloading::Library;

use crate::buffer::{Buffer, Place};
use crate::error::{Error, Result};
use crate::foreign::{functions, why_not_loaded};

const SONAME: &str = "libgdrapi.so.2";
const DRIVER: &str = "/dev/gdrdrv";
/// `GDR_ATTR_USING_DMA_BUF_MMAP`
const USES_DMA_BUF: c_int = 3;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Handle(c_ulong);

/// `gdr_info_v2_t`, of which the first version is a prefix.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Info {
    va: u64,
    mapped_size: u64,
    rest: [u64; 4],
}

functions! {
    struct Api;
    required {
        fn gdr_open() -> *mut c_void;
        fn gdr_close(*mut c_void) -> c_int;
        fn gdr_pin_buffer(*mut c_void, c_ulong, usize, u64, u32, *mut Handle) -> c_int;
        fn gdr_unpin_buffer(*mut c_void, Handle) -> c_int;
        fn gdr_get_info(*mut c_void, Handle, *mut Info) -> c_int;
        fn gdr_map(*mut c_void, Handle, *mut *mut u8, usize) -> c_int;
        fn gdr_unmap(*mut c_void, Handle, *mut u8, usize) -> c_int;
        fn gdr_copy_to_mapping(Handle, *mut u8, *const u8, usize) -> c_int;
        fn gdr_copy_from_mapping(Handle, *mut u8, *const u8, usize) -> c_int;
        fn gdr_runtime_get_version(*mut c_int, *mut c_int);
    }
    optional {
        fn gdr_get_info_v2(*mut c_void, Handle, *mut Info) -> c_int;
        fn gdr_get_attribute(*mut c_void, c_int, *mut c_int) -> c_int;
    }
}

/// The open library.
pub struct Gdrcopy {
    api: Api,
    raw: *mut c_void,
}

/// A device buffer that the CPU can reach.
pub struct Mapping {
    library: Rc<Gdrcopy>,
    handle: Handle,
    /// Null until it is mapped.
    start: *mut u8,
    len: usize,
    /// From `start` to the buffer's first byte.
    offset: usize,
    buffer: Buffer,
}

impl Gdrcopy {
    /// Loads the library from `path`, or else by its usual name, and opens it.
    pub fn open(path: Option<&Path>) -> Result<Rc<Self>> {
        let name = path.unwrap_or(SONAME.as_ref());
        // SAFETY: loading the vendor's library runs its initialisers, which have no preconditions.
        let library = unsafe { Library::new(name) }.map_err(|error| {
            let why = why_not_loaded(&error);
            Error::Unavailable(format!("GDRCopy cannot be loaded ({why}); install it, or pass --gdrcopy-library"))
        })?;
        let api = Api::bind(library).map_err(|function| {
            Error::Unavailable(format!("{} is not GDRCopy 2.0 or later: it lacks {function}", name.display()))
        })?;
        // SAFETY: the call has no preconditions.
        let raw = unsafe { (api.gdr_open)() };
        if raw.is_null() {
            return Err(Error::Unavailable(format!(
                "GDRCopy {} does not open: {}; from GDRCopy 2.6, a driver for CUDA 13.3 does without that module",
                version(&api),
                state_of_driver()
            )));
        }
        Ok(Rc::new(Self { api, raw }))
    }

    /// Its version and its back end.
    pub fn describe(&self) -> String {
        let mut dma_buf = 0;
        // SAFETY: the library is open, and the pointer is to a local. One that does not know this attribute
        // has only the module, and leaves 0.
        self.api.gdr_get_attribute.map(|get| unsafe { get(self.raw, USES_DMA_BUF, &mut dma_buf) });
        format!("GDRCopy {} through {}", version(&self.api), if dma_buf == 0 { "gdrdrv" } else { "dma-buf" })
    }

    /// Whether this is the test library.
    pub fn is_stand_in(&self) -> bool {
        self.api.is_stand_in
    }

    /// Pins and maps the whole of a device buffer.
    pub fn map(self: &Rc<Self>, buffer: &Buffer) -> Result<Mapping> {
        let ((address, len), mut handle, mut info) = (buffer.expose()?, Handle::default(), Info::default());
        let (Self { api, raw }, library) = (&**self, self.clone());
        let refused = |call, status| match status {
            0 => Ok(()),
            _ => Err(Error::Unavailable(format!(
                "{call} failed for {len} bytes with {}; the GPU's BAR1 may be full, or it has no GPUDirect RDMA, \
                 as GeForce cards have not (GDRCOPY_ENABLE_LOGGING=1 and the kernel's log tell more)",
                describe(status)
            ))),
        };
        // SAFETY: the range is whole GPU pages of one allocation, which the mapping keeps alive, and the
        // pointers are to locals.
        let mut mapping = unsafe {
            refused("gdr_pin_buffer", (api.gdr_pin_buffer)(*raw, address as c_ulong, len, 0, 0, &mut handle))?;
            let mut mapping =
                Mapping { library, handle, start: ptr::null_mut(), len, offset: 0, buffer: buffer.clone() };
            let mut start = ptr::null_mut();
            refused("gdr_map", (api.gdr_map)(*raw, handle, &mut start, len))?;
            mapping.start = start;
            // The symbol without a suffix is the old call, which works only with the module.
            refused("gdr_get_info", api.gdr_get_info_v2.unwrap_or(api.gdr_get_info)(*raw, handle, &mut info))?;
            mapping
        };
        let offset = address.checked_sub(info.va).map(|offset| offset as usize);
        let outside = || Error::Failed("GDRCopy has mapped other pages than the buffer's".into());
        mapping.offset = offset.filter(|offset| offset + buffer.size() <= len).ok_or_else(outside)?;
        Ok(mapping)
    }
}

impl Mapping {
    /// Stores `len` bytes from host memory at `offset`. A kernel that is launched afterwards sees them.
    #[inline]
    pub fn write(&self, offset: usize, from: Place, len: usize) -> Result<()> {
        let (to, from) = (self.pointer(offset, len), from.buffer.host_pointer(from.offset, len));
        // SAFETY: both ranges are inside live mappings.
        copied(unsafe { (self.library.api.gdr_copy_to_mapping)(self.handle, to, from, len) })
    }

    /// Loads `len` bytes at `offset` into host memory.
    #[inline]
    pub fn read(&self, offset: usize, to: Place, len: usize) -> Result<()> {
        let (to, from) = (to.buffer.host_pointer(to.offset, len), self.pointer(offset, len));
        // SAFETY: both ranges are inside live mappings.
        copied(unsafe { (self.library.api.gdr_copy_from_mapping)(self.handle, to, from, len) })
    }

    #[inline]
    fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        let within = self.buffer.address(offset, len) - self.buffer.address(0, 0);
        self.start.wrapping_add(self.offset + within as usize)
    }
}

impl Drop for Mapping {
    /// In the order that the library asks for: unmap, unpin, free, close.
    fn drop(&mut self) {
        let Gdrcopy { api, raw } = &*self.library;
        // SAFETY: the handle is pinned, and mapped at `start` unless that is null.
        unsafe {
            if !self.start.is_null() {
                (api.gdr_unmap)(*raw, self.handle, self.start, self.len);
            }
            (api.gdr_unpin_buffer)(*raw, self.handle);
        }
    }
}

impl Drop for Gdrcopy {
    fn drop(&mut self) {
        // SAFETY: it is open, and every mapping holds it.
        unsafe { (self.api.gdr_close)(self.raw) };
    }
}

fn version(api: &Api) -> String {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the pointers are to locals.
    unsafe { (api.gdr_runtime_get_version)(&mut major, &mut minor) };
    format!("{major}.{minor}")
}

fn state_of_driver() -> String {
    match std::fs::File::options().read(true).write(true).open(DRIVER) {
        Ok(_) => format!("{DRIVER} is of a version that does not match it"),
        Err(error) if Path::new("/sys/module/gdrdrv").exists() => {
            format!(
                "gdrdrv is loaded, but {DRIVER} cannot be opened ({error}); a container needs that device passed in"
            )
        }
        Err(_) => "the kernel module gdrdrv is not loaded".into(),
    }
}

/// The dma-buf back end may return a CUDA status in place of an `errno`.
fn describe(status: c_int) -> String {
    format!("status {status} (as an errno: {})", io::Error::from_raw_os_error(status).kind())
}

#[inline]
fn copied(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::Failed(format!("a copy by GDRCopy failed with {}", describe(status)))) }
}
