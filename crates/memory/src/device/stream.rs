//! Streams of the driver's copies, and events that mark a point in one.

use std::ptr;

use cudarc::driver::sys::{self, CUevent, CUstream, CUstream_flags};

use crate::buffer::Word;
use crate::copies::Copies;
use crate::cuda::{Gpu, create_stream, finished};
use crate::error::Result;

/// A queue of GPU work.
pub struct Stream {
    pub(crate) raw: CUstream,
    pub(super) gpu: Gpu,
}

/// A point in a stream.
pub struct Event {
    raw: CUevent,
    _gpu: Gpu,
}

impl Stream {
    /// One that waits for no other stream, not even the default one.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { raw: create_stream(CUstream_flags::CU_STREAM_NON_BLOCKING)?, gpu: gpu.clone() })
    }

    /// One that keeps in order with the default stream.
    pub fn blocking(gpu: &Gpu) -> Result<Self> {
        Ok(Self { raw: create_stream(CUstream_flags::CU_STREAM_DEFAULT)?, gpu: gpu.clone() })
    }

    /// Queues one copy for each message, between buffers that the GPU can reach.
    pub fn copy(&self, copies: &Copies) -> Result<()> {
        let Copies { to, from, len, count } = *copies;
        let (dst, src) = (to.gpu_address(len, count), from.gpu_address(len, count));
        if len == 0 {
            return Ok(());
        }
        (0..count).try_for_each(|index| {
            let (dst, src) = (dst + (index * to.stride) as u64, src + (index * from.stride) as u64);
            // SAFETY: the ranges are inside buffers, which wait for the GPU before they go.
            unsafe { cu!(cuMemcpyAsync(dst, src, len, self.raw)) }
        })
    }

    /// Queues a store of `value`, which the driver fences behind all earlier work of this stream.
    pub fn signal(&self, word: &Word, value: u64) -> Result<()> {
        let fenced = sys::CUstreamWriteValue_flags::CU_STREAM_WRITE_VALUE_DEFAULT as u32;
        // SAFETY: the word is inside a buffer, which waits for the GPU before it goes.
        unsafe { cu!(cuStreamWriteValue64_v2(self.raw, word.gpu_address(), value, fenced)) }
    }

    /// Marks the end of the work queued so far.
    pub fn record(&self) -> Result<Event> {
        Event::on(&self.gpu, self.raw)
    }

    /// Returns when all that was queued is done.
    pub fn synchronise(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { cu!(cuStreamSynchronize(self.raw)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours. The driver lets its queued work finish.
        unsafe { sys::cuStreamDestroy_v2(self.raw) };
    }
}

impl Event {
    /// Marks the end of the default stream, which takes in the blocking streams and no others.
    pub fn on_default_stream(gpu: &Gpu) -> Result<Self> {
        Self::on(gpu, ptr::null_mut())
    }

    fn on(gpu: &Gpu, stream: CUstream) -> Result<Self> {
        let mut event = Self { raw: ptr::null_mut(), _gpu: gpu.clone() };
        // SAFETY: the pointer is to a local, and the stream is live or the default one.
        unsafe {
            cu!(cuEventCreate(&mut event.raw, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            cu!(cuEventRecord(event.raw, stream))?;
        }
        Ok(event)
    }

    /// Whether the stream has got this far.
    pub fn reached(&self) -> Result<bool> {
        // SAFETY: the event is live.
        finished("cuEventQuery", unsafe { sys::cuEventQuery(self.raw) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, or null, which the driver refuses.
        unsafe { sys::cuEventDestroy_v2(self.raw) };
    }
}
