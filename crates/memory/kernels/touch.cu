// Kernels that access GPU memory as an application would, without changing its contents. src/cuda/abi.rs mirrors the
// argument structs.

typedef unsigned long long u64;

struct TouchArgs { u64 base, len; };
struct HandleArgs { u64 base, stride, len, writes; };

// Reads and rewrites each byte with one thread, as OSU does for managed memory.
extern "C" __global__ void ferry_touch(TouchArgs a) {
  u64 i = blockIdx.x * (u64)blockDim.x + threadIdx.x;
  volatile unsigned char* bytes = (volatile unsigned char*)a.base;
  if (i < a.len) bytes[i] = bytes[i];
}

// Reads message blockIdx.y in aligned 16-byte units, and writes it back if a.writes is set.
extern "C" __global__ void ferry_handle(HandleArgs a) {
  u64 base = a.base + blockIdx.y * a.stride, step = gridDim.x * (u64)blockDim.x * 16;
  for (u64 at = (blockIdx.x * (u64)blockDim.x + threadIdx.x) * 16; at < a.len; at += step) {
    u64 low, high;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(base + at) : "memory");
    if (a.writes) asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(base + at), "l"(low), "l"(high) : "memory");
  }
}
