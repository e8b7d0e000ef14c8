//! A delayed write to a buffer, for fault injection. It imitates a copy that was reported complete too early.
#![allow(unsafe_code)]

use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{ptr, thread};

use crate::buffer::Buffer;
use crate::error::{Error, Result};

/// A pending delayed write. Dropping it performs the write at once and waits for it.
pub struct DelayedWrite {
    /// The writing thread, and a channel whose closing ends the thread's delay.
    writer: Option<(Sender<()>, JoinHandle<()>)>,
    _buffer: Buffer,
}

impl Buffer {
    /// Starts a thread that copies `bytes` into the buffer at `offset` after `delay`.
    pub fn write_delayed(&self, offset: usize, bytes: Vec<u8>, delay: Duration) -> Result<DelayedWrite> {
        let to = self.range(offset, bytes.len()).address();
        let write: Box<dyn FnOnce() + Send> = match self.owning_gpu() {
            Some(gpu) => {
                // SAFETY: the `DelayedWrite` holds the buffer, and with it the GPU, until the thread has ended.
                let write = unsafe { gpu.deferred_write(to, bytes) };
                // The error is ignored, because the thread that owns the GPU sees the same failure.
                Box::new(|| _ = write())
            }
            // SAFETY: the range is host memory of this process, which no reference points into. The `DelayedWrite` holds
            // the buffer until the thread has ended.
            None => Box::new(move || unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to as *mut u8, bytes.len()) }),
        };
        let (sender, receiver) = mpsc::channel();
        let thread = thread::Builder::new().spawn(move || {
            let _ = receiver.recv_timeout(delay);
            write();
        });
        let thread = thread.map_err(|error| Error::Failed(format!("cannot start a thread: {error}")))?;
        Ok(DelayedWrite { writer: Some((sender, thread)), _buffer: self.clone() })
    }
}

impl Drop for DelayedWrite {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.writer.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}
