// Moves messages and then raises a counter in host memory. src/cuda/mover.rs is the host's half of
// the protocol, and src/cuda/abi.rs mirrors every struct here.

typedef unsigned long long u64;
typedef unsigned int u32;

struct Copies { u64 dst, src, len, count, dst_stride, src_stride; };

// Device memory through which the blocks of a grid talk. Zeroed once.
struct Relay {
  u64 go;    // the counter's next value, above the number of blocks that take part
  u64 stop;  // the launch that is to end
  u64 dst, src, len;
  u64 apart[27];
  u64 arrived;
};

// Host memory. Each command word carries a tag in its top byte, so that one read across the bus
// both finds a command and proves that it is whole.
struct Doorbell {
  u64 command[4];  // destination, source, length, the counter's next value
  u64 stop;        // the launch that is to end
  u64 apart[27];
  u64 ended;       // the launch that has ended, above the last tag that it took
};

struct WindowArgs { Copies copies; u64 relay, counter, value; };
struct ResidentArgs { u64 doorbell, relay, counter, value, tag, launch, idle_cycles; };

constexpr int UNROLL = 4;
constexpr u64 UNTAGGED = ~0ull >> 8;
constexpr u32 WARP = 0xFFFFFFFF;

__device__ u64 acquire_system(const u64* p) {
  u64 v;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(v) : "l"(p) : "memory");
  return v;
}
__device__ void release_system(u64* p, u64 v) { asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(p), "l"(v) : "memory"); }
__device__ u64 acquire_gpu(const u64* p) {
  u64 v;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(v) : "l"(p) : "memory");
  return v;
}
__device__ void release_gpu(u64* p, u64 v) { asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(p), "l"(v) : "memory"); }
__device__ u64 arrive(u64* p) {
  u64 v;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(v) : "l"(p) : "memory");
  return v;
}

// One block copies n bytes. The loads are uncached: the source changes under a resident kernel, and
// a message from the host must cross the bus each time it is sent.
__device__ void copy_tile(char* dst, const char* src, u32 n) {
  if (((u64)dst ^ (u64)src) & 15) {
    for (u32 i = threadIdx.x; i < n; i += blockDim.x) __stcg(dst + i, __ldcv(src + i));
    return;
  }
  u32 head = min(n, (u32)(-(u64)dst & 15)), body = (n - head) / 16;
  if (threadIdx.x < n - body * 16) {
    u32 at = threadIdx.x < head ? threadIdx.x : threadIdx.x + body * 16;
    __stcg(dst + at, __ldcv(src + at));
  }
  uint4* to = (uint4*)(dst + head);
  const uint4* from = (const uint4*)(src + head);
  uint4 held[UNROLL];
#pragma unroll
  for (u32 k = 0, i = threadIdx.x; k < UNROLL; k++, i += blockDim.x)
    if (i < body) held[k] = __ldcv(from + i);
#pragma unroll
  for (u32 k = 0, i = threadIdx.x; k < UNROLL; k++, i += blockDim.x)
    if (i < body) __stcg(to + i, held[k]);
}

// This block's share of the copies. Tiles are short while that spreads the work over more blocks.
// blockDim.x is a power of two.
__device__ void copy_share(const Copies& c, u32 blocks) {
  u32 tile = blockDim.x * 16;
  if (c.len * c.count > (u64)tile * blocks) tile *= UNROLL;
  u64 tiles = (c.len + tile - 1) >> (__ffs(tile) - 1);
  for (u64 t = blockIdx.x; t < tiles * c.count; t += blocks) {
    u64 message = c.count == 1 ? 0 : t / tiles, at = (t - message * tiles) * tile;
    copy_tile((char*)(c.dst + message * c.dst_stride + at), (const char*)(c.src + message * c.src_stride + at),
              (u32)min((u64)tile, c.len - at));
  }
}

// The last block to finish raises the counter. The release has system scope, so whoever sees the
// new value, on the host or on another GPU, also sees the bytes of every block.
__device__ void finish(Relay* relay, u32 blocks, u64 counter, u64 value) {
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (blocks > 1) {
    if (arrive(&relay->arrived) != blocks - 1) return;
    *(volatile u64*)&relay->arrived = 0;
  }
  release_system((u64*)counter, value);
}

extern "C" __global__ void __launch_bounds__(512) ferry_window(WindowArgs a) {
  copy_share(a.copies, gridDim.x);
  finish((Relay*)a.relay, gridDim.x, a.counter, a.value);
}

struct Order { u64 dst, src, len, value; u32 blocks; };  // no blocks: end

// Block 0's first warp waits for the host, and wakes as many other blocks as the message is worth.
__device__ void lead(const ResidentArgs& a, u64& tag, Order& order) {
  Doorbell* bell = (Doorbell*)a.doorbell;
  Relay* relay = (Relay*)a.relay;
  u64 next = (tag + 1) & 0xFF, since = clock64(), word = 0;
  for (;;) {
    if (threadIdx.x < 5) word = acquire_system((const u64*)bell + threadIdx.x);
    if (__all_sync(WARP, threadIdx.x >= 4 || word >> 56 == next)) break;
    if (__any_sync(WARP, (threadIdx.x == 4 && word == a.launch) || clock64() - since > a.idle_cycles)) {
      if (threadIdx.x == 0) {
        order.blocks = 0;
        release_gpu(&relay->stop, a.launch);
        release_system(&bell->ended, a.launch << 8 | tag);
      }
      return;
    }
  }
  tag = next;
  word &= UNTAGGED;
  u64 src = __shfl_sync(WARP, word, 1), len = __shfl_sync(WARP, word, 2), value = __shfl_sync(WARP, word, 3);
  if (threadIdx.x != 0) return;
  u32 tile = blockDim.x * 16;
  u32 blocks = len <= 2 * tile ? 1 : (u32)min((u64)gridDim.x, (len + tile - 1) >> (__ffs(tile) - 1));
  order = Order{word, src, len, value, blocks};
  if (blocks == 1) return;
  relay->dst = word;
  relay->src = src;
  relay->len = len;
  release_gpu(&relay->go, value << 16 | blocks);
}

// The first thread of every other block waits for block 0. An order stays in the relay until all
// its blocks have arrived, and one given before the stop is still carried out.
__device__ void follow(const ResidentArgs& a, u64& seen, Order& order) {
  Relay* relay = (Relay*)a.relay;
  for (bool stopping = false;;) {
    u64 go = acquire_gpu(&relay->go);
    if (go >> 16 > seen && blockIdx.x < (go & 0xFFFF)) {
      seen = go >> 16;
      order = Order{__ldcg(&relay->dst), __ldcg(&relay->src), __ldcg(&relay->len), seen, (u32)(go & 0xFFFF)};
      return;
    }
    if (stopping) {
      order.blocks = 0;
      return;
    }
    stopping = acquire_gpu(&relay->stop) == a.launch;
  }
}

// Serves one message at a time until the host stops it or goes quiet.
extern "C" __global__ void __launch_bounds__(512) ferry_resident(ResidentArgs a) {
  __shared__ Order order;
  u64 tag = a.tag, seen = a.value;
  for (;;) {
    if (blockIdx.x == 0 && threadIdx.x < 32) lead(a, tag, order);
    if (blockIdx.x != 0 && threadIdx.x == 0) follow(a, seen, order);
    __syncthreads();
    Order mine = order;
    if (!mine.blocks) return;
    copy_share(Copies{mine.dst, mine.src, mine.len, 1, 0, 0}, mine.blocks);
    finish((Relay*)a.relay, mine.blocks, a.counter, mine.value);
  }
}
