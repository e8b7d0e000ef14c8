//! An emulated libibverbs with two HCAs, for the cases that Soft-RoCE cannot test.
//!
//! The emulated HCAs have LIDs, register dma-bufs, and access device memory. Like real HCAs, they read a source buffer
//! some time after the post, free a send queue entry only when a later completion is polled, and fail a message for
//! which no receive is posted. Their limits are deliberately small and unusual. All pointer arguments are trusted to be
//! valid as the verbs manual requires.
#![allow(unsafe_code)]

mod data_path;
mod hca;
mod queue_state;
mod queues;
mod regions;

use std::ptr;

/// Allocates a handle that is never freed, so that a background thread can still use it after it is destroyed.
fn leak<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// Sets `errno` and returns null, as a verbs call does on failure.
fn fail<T>(errno: i32) -> *mut T {
    // SAFETY: `__errno_location` returns a valid pointer to the calling thread's `errno`.
    unsafe { *libc::__errno_location() = errno };
    ptr::null_mut()
}
