// Uses memory on the GPU as a program would, and changes no byte. src/cuda/abi.rs mirrors the structs.

typedef unsigned long long u64;

struct TouchArgs { u64 base, len; };
struct HandleArgs { u64 base, stride, len, writes; };

// As OSU does with managed memory: one thread a byte, which it reads and writes back.
extern "C" __global__ void ferry_touch(TouchArgs a) {
  u64 i = blockIdx.x * (u64)blockDim.x + threadIdx.x;
  volatile unsigned char* bytes = (volatile unsigned char*)a.base;
  if (i < a.len) bytes[i] = bytes[i];
}

// Reads a message for each row of the grid, 16 aligned bytes at a time, and perhaps writes it back.
extern "C" __global__ void ferry_handle(HandleArgs a) {
  u64 base = a.base + blockIdx.y * a.stride, step = gridDim.x * (u64)blockDim.x * 16;
  for (u64 at = (blockIdx.x * (u64)blockDim.x + threadIdx.x) * 16; at < a.len; at += step) {
    u64 low, high;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(base + at) : "memory");
    if (a.writes) asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(base + at), "l"(low), "l"(high) : "memory");
  }
}
