// A persistent kernel that copies messages and then updates a completion counter in host memory.
// src/device/copy_kernel.rs is the host side of the protocol, and src/cuda/abi.rs mirrors the shared definitions.
//
// Each word of a command has a tag in its top byte, so a single read both detects a command and proves that it is
// complete. That read needs no fence, because the loads after it are uncached and take their addresses from it.

typedef unsigned long long u64;
typedef unsigned int u32;

// The words of a command. VALUE is stored in the completion counter when the copy is complete.
enum Field { DST, LEN, VALUE, SRC, COUNT, DST_STRIDE, SRC_STRIDE, FIELDS };

// Flags in the upper bits of the LEN word.
constexpr u64 INLINE_TO_DEVICE = 1ull << 55;  // The payload is in the words from SRC on, seven bytes in each.
constexpr u64 INLINE_TO_HOST = 1ull << 54;    // The payload goes to the mailbox in such words, and the host unpacks it.
constexpr u64 SMALL_TILES = 1ull << 53;       // Keep few loads in flight: loads of one host address are serialized.
constexpr u64 SECOND_COUNTER = 1ull << 52;    // Update counters[1] instead of counters[0].
constexpr u64 LENGTH = SECOND_COUNTER - 1, UNTAGGED = ~0ull >> 8;

// Pinned host memory through which the host and block 0 communicate.
struct Doorbell {
  u64 command[FIELDS];
  u64 stop;  // The host writes the number of the launch that must exit.
  u64 padding[8];
  u64 mailbox[4];
  u64 more_padding[12];
  u64 ended;  // The kernel writes launch << 8 | the tag of its last command when it exits.
};

// Device memory through which block 0 passes commands to the worker blocks. The host zeroes it once.
struct Relay {
  u64 command[FIELDS];
  u64 serial;  // The sequence number of the command, with a tag like the other words.
  u64 stop;
  u64 padding[23];
  u64 done;  // The sequence number of the last completed command.
  u64 more_padding[15];
  u32 arrived;
};

// `tag` is that of the last command already executed, and `launch` numbers the launches from 1.
struct ResidentArgs { u64 doorbell, relay, counters[2], tag, launch, idle_cycles; };

constexpr u32 THREADS = 256, UNROLL = 8, WARP = 32, ALL_LANES = 0xFFFFFFFF;

__device__ u64 load(const u64* p) { return *(const volatile u64*)p; }
__device__ void store(u64* p, u64 v) { *(volatile u64*)p = v; }
__device__ u64 field(u64 word, u32 lane) { return __shfl_sync(ALL_LANES, word, lane) & UNTAGGED; }
__device__ u64* counter(const ResidentArgs& a, u64 len) {
  return (u64*)(len & SECOND_COUNTER ? a.counters[1] : a.counters[0]);
}

// An observer on the host or on any GPU that sees a store after this fence also sees the stores before it.
__device__ void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
// Orders stores like fence_system, but only for observers on this GPU.
__device__ void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Copies n bytes with `threads` threads. The loads are uncached, because the source changes while the kernel is
// running, and because a message from the host must cross PCIe every time that it is sent.
template <u32 threads>
__device__ void copy_tile(char* dst, const char* src, u32 n) {
  if (((u64)dst ^ (u64)src) & 15) {
    for (u32 i = threadIdx.x; i < n; i += threads) __stcg(dst + i, __ldcv(src + i));
    return;
  }
  u32 head = min(n, (u32)(-(u64)dst & 15)), body = (n - head) / 16;
  bool has_edge = threadIdx.x < n - body * 16;
  u32 at = threadIdx.x < head ? threadIdx.x : threadIdx.x + body * 16;
  char edge = has_edge ? __ldcv(src + at) : 0;
  uint4* to = (uint4*)(dst + head);
  const uint4* from = (const uint4*)(src + head);
  uint4 held[UNROLL];
#pragma unroll
  for (u32 k = 0, i = threadIdx.x; k < UNROLL; k++, i += threads)
    if (i < body) held[k] = __ldcv(from + i);
#pragma unroll
  for (u32 k = 0, i = threadIdx.x; k < UNROLL; k++, i += threads)
    if (i < body) __stcg(to + i, held[k]);
  if (has_edge) __stcg(dst + at, edge);
}

// Executes one command in the first warp of block 0. The warp copies a short message itself and passes longer ones to
// the worker blocks. It does not poll the doorbell while they copy, because their fences would wait behind its reads.
__device__ void execute_command(const ResidentArgs& a, u64 word, u64 tag, u64& serial) {
  Relay* relay = (Relay*)a.relay;
  u32 lane = threadIdx.x;
  u64 dst = field(word, DST), len = field(word, LEN), value = field(word, VALUE), src = field(word, SRC);
  if (len & INLINE_TO_HOST) {
    u64 packed = tag << 56;
#pragma unroll
    for (u32 k = 0; k < 7; k++)
      if (lane * 7 + k < (u32)len) packed |= (u64)__ldcv((const unsigned char*)src + lane * 7 + k) << 8 * k;
    if (lane < 4) store(((Doorbell*)a.doorbell)->mailbox + lane, packed);
    return;
  }
  if (len & INLINE_TO_DEVICE) {
    char byte = field(word, SRC + lane / 7) >> lane % 7 * 8;
    if (lane < (u32)len) __stcg((char*)dst + lane, byte);
  } else if (field(word, COUNT) == 1 && (len & LENGTH) <= WARP * 16 * UNROLL) {
    copy_tile<WARP>((char*)dst, (const char*)src, (u32)len);
  } else {
    serial++;
    if (lane <= FIELDS) store((u64*)relay + lane, serial << 56 | (lane < FIELDS ? word & UNTAGGED : serial));
    // The wait has a timeout, because worker blocks that are not scheduled yet may need this block's resources.
    for (u64 since = clock64(); lane == 0 && load(&relay->done) != serial && clock64() - since < a.idle_cycles;) {}
    return;
  }
  __syncwarp();
  if (lane != 0) return;
  fence_system();
  store(counter(a, len), value);
}

// The loop of block 0's first warp: executes commands until the host stops the kernel or the idle timeout expires.
__device__ void poll_doorbell(const ResidentArgs& a) {
  Doorbell* bell = (Doorbell*)a.doorbell;
  Relay* relay = (Relay*)a.relay;
  u64 tag = a.tag, serial = load(&relay->done), since = clock64();
  for (u32 lane = threadIdx.x;;) {
    u64 word = lane <= FIELDS ? load((u64*)bell + lane) : 0, next = (tag + 1) & 0xFF;
    if (__all_sync(ALL_LANES, lane >= FIELDS || word >> 56 == next)) {
      execute_command(a, word, tag = next, serial);
      __syncwarp();
      since = clock64();
    } else if (__any_sync(ALL_LANES, (lane == FIELDS && word == a.launch) || clock64() - since > a.idle_cycles)) {
      break;
    }
  }
  __syncwarp();
  if (threadIdx.x != 0) return;
  fence_system();
  store(&relay->stop, a.launch);
  store(&bell->ended, a.launch << 8 | tag);
}

// Makes one warp wait for a command newer than `seen`, and copies it with its sequence number to `order`. At exit it
// writes zeroes instead. A command stays in the relay until it is complete, and one issued before the stop still runs.
__device__ void wait_for_command(const ResidentArgs& a, u64 seen, u64* order) {
  u32 lane = threadIdx.x;
  for (bool stopping = false;;) {
    u64 word = lane <= FIELDS + 1 ? load((u64*)a.relay + lane) : 0, serial = field(word, FIELDS);
    bool is_new = __all_sync(ALL_LANES, lane > FIELDS || word >> 56 == (serial & 0xFF)) && serial > seen;
    if (is_new || stopping) {
      if (lane <= FIELDS) order[lane] = is_new ? word & UNTAGGED : 0;
      return;
    }
    stopping = field(word, FIELDS + 1) == a.launch;
    if (stopping) __threadfence();
  }
}

// Copies this worker block's share of a command. Tiles are kept small as long as that spreads the work over more
// blocks.
__device__ void copy_tiles(const ResidentArgs& a, const u64* order) {
  u32 block = blockIdx.x - 1, blocks = gridDim.x - 1, shift = __ffs(THREADS * 16) - 1;
  u64 len = order[LEN] & LENGTH, count = order[COUNT];
  while (!(order[LEN] & SMALL_TILES) && 1u << shift < THREADS * 16 * UNROLL && len * count > (u64)blocks << shift)
    shift++;
  u64 tiles = max(1ull, (len + (1u << shift) - 1) >> shift);
  for (u64 t = block; t < tiles * count; t += blocks) {
    u64 message = count == 1 ? 0 : t / tiles, at = (t - message * tiles) << shift;
    copy_tile<THREADS>((char*)(order[DST] + message * order[DST_STRIDE] + at),
                       (const char*)(order[SRC] + message * order[SRC_STRIDE] + at), (u32)min(1ull << shift, len - at));
  }
  // Each block releases its bytes to the other blocks with a fence, and then counts its arrival. The count is a relaxed
  // atomic, so the last block needs a fence after it to acquire those bytes. That fence has system scope, and
  // so it also releases them to whoever sees the counter.
  u32 busy = (u32)min((u64)blocks, tiles * count);
  __syncthreads();
  if (threadIdx.x != 0 || block >= busy) return;
  Relay* relay = (Relay*)a.relay;
  if (busy > 1) {
    fence_gpu();
    if (atomicInc(&relay->arrived, busy - 1) != busy - 1) return;
  }
  fence_system();
  store(&relay->done, order[FIELDS]);
  store(counter(a, order[LEN]), order[VALUE]);
}

// The loop of a worker block: executes the commands from the relay until block 0 has exited.
__device__ void follow(const ResidentArgs& a) {
  __shared__ u64 orders[2][FIELDS + 1];
  for (u64 seen = load(&((Relay*)a.relay)->done), turn = 0;; turn ^= 1) {
    if (threadIdx.x < WARP) wait_for_command(a, seen, orders[turn]);
    __syncthreads();
    seen = orders[turn][FIELDS];
    if (!seen) return;
    copy_tiles(a, orders[turn]);
  }
}

// Executes one command at a time until the host stops it or the idle timeout expires. It needs at least two blocks.
extern "C" __global__ void __launch_bounds__(THREADS, 4) ferry_resident(ResidentArgs a) {
  if (blockIdx.x != 0) follow(a);
  else if (threadIdx.x < WARP) poll_doorbell(a);
}
