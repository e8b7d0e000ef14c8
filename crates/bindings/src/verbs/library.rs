//! Loads libibverbs and looks up its exported functions. The data-path functions (post and poll) are not exported: each
//! `ibv_context` has them in its `ops` table.

use std::ffi::{c_char, c_int};

use ferrybench_memory::{Error, Result};
use libloading::Library;

use super::abi::*;
use crate::dynlib::{functions, loader_error_text};

functions! {
    struct Api;
    required {
        fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        fn ibv_free_device_list(*mut *mut ibv_device);
        fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        fn ibv_close_device(*mut ibv_context) -> c_int;
        fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        fn ibv_query_gid(*mut ibv_context, u8, c_int, *mut [u64; 2]) -> c_int;
        fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        fn ibv_reg_mr_iova2(*mut ibv_pd, usize, usize, u64, u32) -> *mut ibv_mr;
        fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        fn ibv_create_cq(*mut ibv_context, c_int, usize, usize, c_int) -> *mut ibv_cq;
        fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, u32) -> c_int;
        fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        fn ibv_wc_status_str(u32) -> *const c_char;
    }
    optional {
        fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, u32) -> *mut ibv_mr;
    }
}

pub(super) fn load() -> Result<Api> {
    // SAFETY: loading the library runs its initializers, which have no preconditions.
    let library = unsafe { Library::new("libibverbs.so.1") }.map_err(|error| {
        let why = loader_error_text(&error);
        Error::Unavailable(format!("libibverbs cannot be loaded ({why}); install rdma-core"))
    })?;
    Api::bind(library)
        .map_err(|function| Error::Unavailable(format!("libibverbs lacks {function}; install rdma-core 28 or later")))
}

/// Checks the result of a call that returns null and sets `errno` on failure.
pub(super) fn check_pointer<T>(pointer: *mut T) -> std::io::Result<*mut T> {
    if pointer.is_null() { Err(std::io::Error::last_os_error()) } else { Ok(pointer) }
}

/// Checks the result of a call that returns an `errno` value. Some providers return it negated.
pub(super) fn check_status(status: c_int) -> std::io::Result<()> {
    if status == 0 { Ok(()) } else { Err(std::io::Error::from_raw_os_error(status.abs())) }
}
