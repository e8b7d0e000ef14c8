// A resident kernel that moves messages and then raises a counter in host memory. src/device/mover.rs is
// the host's half of the protocol, and src/cuda/abi.rs mirrors what they share.
//
// Each word of a command has a tag in its top byte, so that one read both finds a command and proves
// that it is whole. That read needs no fence: the loads after it are uncached, and take their addresses from it.

typedef unsigned long long u64;
typedef unsigned int u32;

enum Field { DST, LEN, VALUE, SRC, COUNT, DST_STRIDE, SRC_STRIDE, FIELDS };

// Flags above the length.
constexpr u64 CARRIED = 1ull << 55;  // the message is in the words from SRC on, seven bytes in each
constexpr u64 MAILED = 1ull << 54;   // it goes to the mailbox in such words, and the host does the rest
constexpr u64 GENTLE = 1ull << 53;   // few loads at once: those of one host address wait for each other
constexpr u64 SECOND = 1ull << 52;   // which counter it raises
constexpr u64 LENGTH = SECOND - 1, UNTAGGED = ~0ull >> 8;

// Host memory.
struct Doorbell {
  u64 command[FIELDS];
  u64 stop;  // the launch that is to end
  u64 apart[8];
  u64 mailbox[4];
  u64 further_apart[12];
  u64 ended;  // the launch that has ended, above the last tag that it took
};

// Device memory through which the blocks talk. Zeroed once.
struct Relay {
  u64 command[FIELDS];
  u64 serial;  // the number of that command, tagged likewise
  u64 stop;
  u64 apart[23];
  u64 done;  // the last serial that has landed
  u64 further_apart[15];
  u32 arrived;
};

struct ResidentArgs { u64 doorbell, relay, counters[2], tag, launch, idle_cycles; };

constexpr u32 THREADS = 256, UNROLL = 8, WARP = 32, ALL_LANES = 0xFFFFFFFF;

__device__ u64 load(const u64* p) { return *(const volatile u64*)p; }
__device__ void store(u64* p, u64 v) { *(volatile u64*)p = v; }
__device__ u64 field(u64 word, u32 lane) { return __shfl_sync(ALL_LANES, word, lane) & UNTAGGED; }
__device__ u64* counter(const ResidentArgs& a, u64 len) { return (u64*)(len & SECOND ? a.counters[1] : a.counters[0]); }

// Whoever sees a later store, on the host or on another GPU, also sees the earlier ones.
__device__ void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
// The same, for the threads of this GPU only.
__device__ void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// So many threads copy n bytes. The loads are uncached: the source changes under a resident kernel,
// and a message from the host must cross the bus each time it is sent.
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

// Block 0's first warp moves a short message itself. It does not poll while the other blocks move
// longer ones, because their fences would wait behind its reads.
__device__ void obey(const ResidentArgs& a, u64 word, u64 tag, u64& serial) {
  Relay* relay = (Relay*)a.relay;
  u32 lane = threadIdx.x;
  u64 dst = field(word, DST), len = field(word, LEN), value = field(word, VALUE), src = field(word, SRC);
  if (len & MAILED) {
    u64 letter = tag << 56;
#pragma unroll
    for (u32 k = 0; k < 7; k++)
      if (lane * 7 + k < (u32)len) letter |= (u64)__ldcv((const unsigned char*)src + lane * 7 + k) << 8 * k;
    if (lane < 4) store(((Doorbell*)a.doorbell)->mailbox + lane, letter);
    return;
  }
  if (len & CARRIED) {
    char byte = field(word, SRC + lane / 7) >> lane % 7 * 8;
    if (lane < (u32)len) __stcg((char*)dst + lane, byte);
  } else if (field(word, COUNT) == 1 && (len & LENGTH) <= WARP * 16 * UNROLL) {
    copy_tile<WARP>((char*)dst, (const char*)src, (u32)len);
  } else {
    serial++;
    if (lane <= FIELDS) store((u64*)relay + lane, serial << 56 | (lane < FIELDS ? word & UNTAGGED : serial));
    // Blocks that have yet to find room on the GPU may need this one's.
    for (u64 since = clock64(); lane == 0 && load(&relay->done) != serial && clock64() - since < a.idle_cycles;) {}
    return;
  }
  __syncwarp();
  if (lane != 0) return;
  fence_system();
  store(counter(a, len), value);
}

__device__ void lead(const ResidentArgs& a) {
  Doorbell* bell = (Doorbell*)a.doorbell;
  Relay* relay = (Relay*)a.relay;
  u64 tag = a.tag, serial = load(&relay->done), since = clock64();
  for (u32 lane = threadIdx.x;;) {
    u64 word = lane <= FIELDS ? load((u64*)bell + lane) : 0, next = (tag + 1) & 0xFF;
    if (__all_sync(ALL_LANES, lane >= FIELDS || word >> 56 == next)) {
      obey(a, word, tag = next, serial);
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

// A warp waits for a command after the `seen` one, and copies it with its serial to `order`. That is 0 at the end.
// A command stays in the relay until it has landed, and one given before the stop is still carried out.
__device__ void await(const ResidentArgs& a, u64 seen, u64* order) {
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

// This block's share of a command. Tiles are short while that spreads the work over more blocks.
__device__ void share(const ResidentArgs& a, const u64* order) {
  u32 block = blockIdx.x - 1, blocks = gridDim.x - 1, shift = __ffs(THREADS * 16) - 1;
  u64 len = order[LEN] & LENGTH, count = order[COUNT];
  while (!(order[LEN] & GENTLE) && 1u << shift < THREADS * 16 * UNROLL && len * count > (u64)blocks << shift) shift++;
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

__device__ void follow(const ResidentArgs& a) {
  __shared__ u64 orders[2][FIELDS + 1];
  for (u64 seen = load(&((Relay*)a.relay)->done), turn = 0;; turn ^= 1) {
    if (threadIdx.x < WARP) await(a, seen, orders[turn]);
    __syncthreads();
    seen = orders[turn][FIELDS];
    if (!seen) return;
    share(a, orders[turn]);
  }
}

// Serves one command at a time until the host stops it or goes quiet. It takes two blocks or more.
extern "C" __global__ void __launch_bounds__(THREADS, 4) ferry_resident(ResidentArgs a) {
  if (blockIdx.x != 0) follow(a);
  else if (threadIdx.x < WARP) lead(a);
}
