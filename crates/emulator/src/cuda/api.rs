//! The emulated entry points of the CUDA driver API for devices, memory, streams and kernels. Handles are small integers.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;

use ferrybench_memory::abi::EMULATED_GPU_NAME;

use super::address_space::{CAPACITY, FIRST_DEVICE_ADDRESS, IpcHandle, Origin};
use super::context::{gpu_number, has_sync_memops, require_context, require_initialized};
use super::streams::{DEFAULT_STREAM, Node, Operation, Stream, device, stream_id, synchronize, synchronize_gpu};
use super::{contents, current, exchange, kernels, streams};
use crate::config::gpu::{GPU_CONFIG, VISIBLE_GPUS, gpu_uuid};
use crate::exports::{Out, require};
use crate::{
    CuResult, ILLEGAL_ADDRESS, INVALID_DEVICE, INVALID_HANDLE, INVALID_VALUE, NOT_FOUND, NOT_READY, NOT_SUPPORTED,
    gpudirect,
};

const KERNELS: [&CStr; 10] = [
    c"ferry_handle",
    c"ferry_resident",
    c"ferry_fill",
    c"ferry_check",
    c"ferry_touch",
    c"ferry_exchange",
    c"ferry_exchange_checked",
    c"ferry_fill_contents",
    c"ferry_check_contents",
    c"ferry_spin",
];
/// A module's handle is that of its context. A function's is its module's times this, plus the kernel's number from 1.
const FUNCTIONS_PER_MODULE: usize = 256;
const NON_BLOCKING: u32 = 1;
const MULTIPROCESSORS: u32 = 16;
const COMPUTE_MODE: u32 = 20;
const L2_CACHE_SIZE: u32 = 38;
const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
const USES_HOST_PAGE_TABLES: u32 = 100;
const RDMA_SUPPORTED: u32 = 116;
const RDMA_FLUSH_OPTIONS: u32 = 117;
const RDMA_WRITES_ORDERING: u32 = 118;
const DMA_BUF_SUPPORTED: u32 = 124;
const MEMORY_TYPE: u32 = 2;
const SYNC_MEMOPS: u32 = 6;
const MAX_THREADS_PER_BLOCK: u32 = 1024;
/// The most shared memory that a launch may request, in bytes, unless the kernel has been given a higher limit.
const MAX_SHARED_BYTES: u32 = 48 << 10;

/// Frees an allocation after waiting for all streams of the GPU, as the real `cuMemFree` does.
fn free_after_sync(address: u64) -> Result<(), CuResult> {
    synchronize_gpu(current::gpu())?;
    device()?.memory.remove(address, &[Origin::Device, Origin::Managed])
}

/// Returns the node that runs `kernel` with a copy of its parameter.
///
/// # Safety
/// `parameters` must point to a pointer to a `T`.
unsafe fn kernel_node<T: Copy + Send + Sync + 'static>(
    parameters: *const *const c_void,
    kernel: impl Fn(T) -> Operation + Send + Sync + 'static,
) -> Node {
    // SAFETY: the caller guarantees both pointers.
    let parameter = unsafe { *(*parameters).cast() };
    Arc::new(move || kernel(parameter))
}

/// Returns the machine's numbers of two GPUs, which must differ.
fn gpu_pair(ordinal: u32, peer: u32) -> Result<[u32; 2], CuResult> {
    require(ordinal != peer, INVALID_DEVICE)?;
    Ok([gpu_number(ordinal)?, gpu_number(peer)?])
}

export! {
    precondition: Ok(());
    fn cuGetErrorName(status: CuResult, name: Out<*const c_char>) {
        require(status == ILLEGAL_ADDRESS, INVALID_VALUE)?;
        name.put(c"CUDA_ERROR_ILLEGAL_ADDRESS".as_ptr())
    }
    fn cuGetErrorString(_status: CuResult, text: Out<*const c_char>) { text.put(c"emulated".as_ptr()) }
}

export! {
    precondition: require_initialized();
    fn cuDeviceGetCount(count: Out<u32>) { count.put(VISIBLE_GPUS.len() as u32) }
    fn cuDeviceGet(gpu: Out<u32>, ordinal: u32) { gpu_number(ordinal).and(gpu.put(ordinal)) }
    fn cuDeviceGetName(name: Out<u8>, room: i32, _gpu: u32) { name.put_text(room, &format!("{EMULATED_GPU_NAME} GPU")) }
    fn cuDeviceGetPCIBusId(address: Out<u8>, room: i32, gpu: u32) { address.put_text(room, &format!("FFFF:{:02X}:00.0", gpu_number(gpu)?)) }
    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, gpu: u32) { uuid.put(gpu_uuid(gpu_number(gpu)?)) }
    fn cuDeviceTotalMem_v2(bytes: Out<u64>, _gpu: u32) { bytes.put(CAPACITY) }
    fn cuDeviceCanAccessPeer(can: Out<u32>, gpu: u32, peer: u32) { can.put((gpu_number(gpu)? != gpu_number(peer)? && GPU_CONFIG.peer_access).into()) }
    fn cuDeviceGetP2PAttribute(rank: Out<u32>, _attribute: u32, gpu: u32, peer: u32) {
        gpu_pair(gpu, peer).and_then(|[gpu, peer]| rank.put((gpu / 2 != peer / 2).into()))
    }
    fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, _gpu: u32) {
        match attribute {
            MULTIPROCESSORS => value.put(4),
            COMPUTE_MODE => value.put(if GPU_CONFIG.is_exclusive { 3 } else { 0 }),
            L2_CACHE_SIZE => value.put(1 << 20),
            COMPUTE_CAPABILITY_MAJOR => value.put(9),
            USES_HOST_PAGE_TABLES => value.put(GPU_CONFIG.is_coherent.into()),
            RDMA_SUPPORTED | RDMA_FLUSH_OPTIONS | DMA_BUF_SUPPORTED => value.put(1),
            RDMA_WRITES_ORDERING => value.put(if GPU_CONFIG.orders_writes { 100 } else { 0 }),
            _ => Err(INVALID_VALUE),
        }
    }

    fn cuMemGetAddressRange_v2(start: Out<u64>, len: Out<u64>, address: u64) {
        device()?.memory.allocation(address).and_then(|(first, bytes, _)| start.put(first).and(len.put(bytes)))
    }
    fn cuPointerGetAttribute(value: Out<u32>, attribute: u32, address: u64) {
        if attribute == MEMORY_TYPE {
            let memory = &mut device()?.memory;
            memory.pointer(address, 1).map_err(|_| INVALID_VALUE)?;
            return value.put(if memory.allocation(address).is_ok() { 2 } else { 1 });
        }
        require(attribute == SYNC_MEMOPS, INVALID_VALUE)?;
        value.put((*device()?.memory.allocation(address)?.2).into())
    }
}

export! {
    precondition: require_context();
    fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) { free.put(device()?.memory.free_bytes()).and(total.put(CAPACITY)) }
    fn cuMemAlloc_v2(address: Out<u64>, len: u64) { address.put(device()?.memory.allocate(len, Origin::Device)?) }
    fn cuMemAllocManaged(address: Out<u64>, len: u64, _flags: u32) { address.put(device()?.memory.allocate(len, Origin::Managed)?) }
    fn cuMemPrefetchAsync(address: u64, len: u64, _to: i32, _stream: usize) { device()?.memory.pointer(address, len).map(drop) }
    fn cuMemFree_v2(address: u64) { free_after_sync(address) }
    fn cuMemHostRegister_v2(start: u64, len: u64, _flags: u32) { device()?.memory.page_lock(start, len) }
    fn cuMemHostGetDevicePointer_v2(address: Out<u64>, start: u64, _flags: u32) { address.put(start) }
    fn cuMemHostAlloc(start: Out<u64>, len: u64, _flags: u32) { start.put(device()?.memory.allocate_on_host(len)?) }
    fn cuMemFreeHost(start: u64) { device()?.memory.remove(start, &[Origin::Host]) }
    fn cuMemHostUnregister(start: u64) { device()?.memory.unlock(start) }
    fn cuIpcGetMemHandle(handle: Out<IpcHandle>, address: u64) { handle.put(device()?.memory.export(address)?) }
    fn cuIpcOpenMemHandle_v2(address: Out<u64>, handle: IpcHandle, _flags: u32) { address.put(device()?.memory.import(handle)?) }
    fn cuIpcCloseMemHandle(address: u64) { device()?.memory.remove(address, &[Origin::Imported]) }

    fn cuPointerSetAttribute(value: &u32, attribute: u32, address: u64) {
        require(attribute == SYNC_MEMOPS, INVALID_VALUE)?;
        require(![Origin::Fabric, Origin::Nccl].contains(&device()?.memory.origin(address)?), NOT_SUPPORTED)?;
        device()?.memory.allocation(address).map(|(.., sync_memops)| *sync_memops = *value != 0)
    }
    fn cuMemGetHandleForAddressRange(descriptor: Out<i32>, address: u64, len: u64, kind: u32, flags: u64) {
        // The flag 1 asks for a mapping over PCIe, which CUDA 12.8 added for GPUs that also have a coherent link.
        require(kind == 1 && flags <= u64::from(GPU_CONFIG.is_coherent && GPU_CONFIG.version >= 12_080), INVALID_VALUE)?;
        descriptor.put(device()?.memory.dma_buf(address, len, flags == 1)?)
    }
    fn cuFlushGPUDirectRDMAWrites(target: u32, scope: u32) { require(target == 0 && scope >= 100, INVALID_VALUE).map(|()| gpudirect::flush()) }

    fn cuStreamCreate(stream: Out<usize>, flags: u32) {
        require(flags <= NON_BLOCKING, INVALID_VALUE)?;
        let streams = &mut device()?.streams;
        let id = streams.len() + 16;
        streams.insert(id, Stream::new(current::gpu(), flags != NON_BLOCKING));
        stream.put(id)
    }
    fn cuStreamDestroy_v2(stream: usize) {
        require(stream != DEFAULT_STREAM, INVALID_HANDLE)?;
        device()?.stream(stream).map(|stream| stream.is_destroyed = true)
    }
    fn cuStreamSynchronize(stream: usize) {
        device()?.stream(stream)?.require_no_capture()?;
        synchronize(|other| other == stream_id(stream))
    }
    fn cuStreamQuery(stream: usize) {
        let mut device = device()?;
        let stream = device.stream(stream)?;
        stream.require_no_capture()?;
        require(stream.finished == stream.queued(), NOT_READY)
    }
    fn cuStreamWriteValue64_v2(stream: usize, address: u64, value: u64, _flags: u32) {
        require(address.is_multiple_of(8), INVALID_VALUE)?;
        device()?.submit(stream, Arc::new(move || streams::store(address, value)))
    }
    fn cuMemsetD8Async(address: u64, value: u8, len: usize, stream: usize) {
        device()?.submit(stream, Arc::new(move || streams::delayed_step(move |memory| memory.write(address, &vec![value; len]))))
    }
    fn cuLaunchHostFunc(stream: usize, function: extern "C" fn(usize), argument: usize) {
        let call = move |_: &_| {
            function(argument);
            Ok(())
        };
        device()?.submit(stream, Arc::new(move || streams::delayed_step(call)))
    }
    fn cuMemcpyAsync(dst: u64, src: u64, len: u64, stream: usize) {
        let mut gpu = device()?;
        let pageable = [dst, src].into_iter().find(|&at| at < FIRST_DEVICE_ADDRESS && gpu.memory.pointer(at, len).is_err());
        let Some(pageable) = pageable else {
            let batch = streams::CopyBatch { dst, src, len, count: 1, dst_stride: 0, src_stride: 0 };
            return gpu.submit(stream, Arc::new(move || streams::copy(batch)));
        };
        // A copy to or from pageable memory completes before the call returns.
        gpu.stream(stream)?.require_no_capture()?;
        drop(gpu);
        synchronize(|other| other == stream_id(stream))?;
        let memory = &mut device()?.memory;
        memory.register(pageable, len)?;
        memory.copy(dst, src, len).and(memory.remove(pageable, &[Origin::Host]))
    }

    fn cuMemcpyHtoD_v2(dst: u64, src: *const u8, len: usize) {
        let marks = device()?.event_dependencies(DEFAULT_STREAM);
        synchronize(|stream| marks.iter().any(|&(awaited, _)| awaited == stream))?;
        // SAFETY: the caller passed a pointer to `len` bytes.
        let bytes = unsafe { std::slice::from_raw_parts(src, len) }.to_vec();
        device()?.enqueue(DEFAULT_STREAM, streams::upload(dst, bytes))?;
        let waits = has_sync_memops() || *device()?.memory.allocation(dst)?.2;
        synchronize(|stream| waits && stream == stream_id(DEFAULT_STREAM))
    }

    fn cuEventCreate(event: Out<usize>, _flags: u32) {
        let events = &mut device()?.events;
        events.push(Some(Vec::new()));
        event.put(events.len())
    }
    fn cuEventRecord(event: usize, stream: usize) {
        let mut device = device()?;
        device.stream(stream)?.require_no_capture()?;
        *device.events[event - 1].as_mut().ok_or(INVALID_HANDLE)? = device.event_dependencies(stream);
        Ok(())
    }
    fn cuEventQuery(event: usize) {
        let device = device()?;
        let awaited = device.events[event - 1].as_ref().ok_or(INVALID_HANDLE)?;
        require(awaited.iter().all(|(stream, queued)| device.streams[stream].finished >= *queued), NOT_READY)
    }
    fn cuEventDestroy_v2(event: usize) { device()?.events[event - 1].take().map(drop).ok_or(INVALID_HANDLE) }

    fn cuModuleLoadData(module: Out<usize>, _image: *const c_void) { module.put(current::context()) }
    fn cuModuleGetFunction(function: Out<usize>, module: usize, name: *const c_char) {
        // SAFETY: the caller passed a C string.
        let name = unsafe { CStr::from_ptr(name) };
        function.put(module * FUNCTIONS_PER_MODULE + KERNELS.iter().position(|kernel| *kernel == name).ok_or(NOT_FOUND)? + 1)
    }
    fn cuLaunchKernel(
        function: usize, blocks: u32, rows: u32, layers: u32, threads: u32, thread_rows: u32, thread_layers: u32, shared: u32,
        stream: usize, parameters: *const *const c_void, _extra: *const c_void
    ) {
        require((1..1 << 31).contains(&blocks) && [rows, layers].iter().all(|count| (1..1 << 16).contains(count)), INVALID_VALUE)?;
        require((1..=MAX_THREADS_PER_BLOCK).contains(&(threads * thread_rows * thread_layers)), INVALID_VALUE)?;
        require(shared <= MAX_SHARED_BYTES, INVALID_VALUE)?;
        // The function and the stream must belong to the current context.
        require(function / FUNCTIONS_PER_MODULE == current::context(), INVALID_HANDLE)?;
        require(device()?.stream(stream)?.gpu == current::gpu(), INVALID_HANDLE)?;
        // SAFETY: each kernel in `KERNELS` has one parameter, and the caller passes a pointer to it.
        let node = unsafe {
            match function % FUNCTIONS_PER_MODULE {
                1 => kernel_node(parameters, move |args| kernels::access_messages(args, rows.into())),
                2 => kernel_node(parameters, kernels::persistent_copy),
                3 => kernel_node(parameters, move |args| kernels::fill(args, layers as usize)),
                4 => kernel_node(parameters, move |args| kernels::check(args, layers as usize)),
                5 => kernel_node(parameters, kernels::touch),
                6 | 7 => kernel_node(parameters, exchange::exchange),
                8 => kernel_node(parameters, move |args| contents::fill(args, rows as usize)),
                9 => kernel_node(parameters, move |args| contents::check(args, rows as usize)),
                _ => kernel_node(parameters, contents::spin),
            }
        };
        device()?.submit(stream, node)
    }
}
