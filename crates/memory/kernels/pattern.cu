// Kernels that fill slots with the payload pattern and check them. The pattern must match the Rust type `Pattern`, and
// src/cuda/abi.rs mirrors the argument and result structs.

typedef unsigned long long u64;
typedef unsigned int u32;

constexpr u64 GUARD = 256;
constexpr u64 GATE_TIMEOUT = 20000000;  // In clock cycles, about 10 ms.
constexpr u64 GOLDEN = 0x9E3779B97F4A7C15ull;

struct PatternArgs {
  u64 base, stride, len, series, first_message;
  u64 invert;    // For ferry_fill: the mask to XOR into every word.
  u64 delay;     // For ferry_fill: the clock cycles to spin before the first write.
  u64 findings;  // For ferry_check: the address of one zeroed SlotFinding for each slot.
  u64 failed;    // For ferry_check: the address of a host flag that is set on any mismatch.
  u64 gate;      // For ferry_check: the address of a host flag to wait for, or 0.
};

// The mismatches in one slot. `end` is the byte offset just past the last wrong byte.
struct SlotFinding {
  // The four 16-bit parts of the first wrong word, each with the complement of the word's index in the upper bits. All
  // four atomicMax operations therefore select the same word, and keep its bytes as they were when read.
  u64 first[4];
  u64 end, bad_bytes;
};

__device__ u64 mix(u64 x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
  return x ^ (x >> 31);
}

struct Key {
  u64 start, mask;
  __device__ Key(u64 series, u64 message) : start(mix(series + message * GOLDEN)), mask(mix(start ^ series)) {}
  __device__ u64 word(u64 index) const {
    u64 x = start + index * GOLDEN;
    return ((x & 0xFFFFFFFFull) * (x >> 32)) ^ (x >> 32) ^ (x << 32) ^ mask;
  }
};

// Returns a mask of the bytes of word `index` that lie outside the message.
__device__ u64 guard_mask(u64 index, u64 len) {
  u64 at = index * 8, end = GUARD + len;
  if (at < GUARD || at >= end) return ~0ull;
  return end - at >= 8 ? 0 : ~0ull << (8 * (end - at));
}

// Stores 16 bytes. A slot may start at any byte, so an unaligned address is written one byte at a time.
__device__ void store_pair(unsigned char* at, u64 low, u64 high) {
  if ((u64)at % 16 == 0) {
    *(ulonglong2*)at = make_ulonglong2(low, high);
    return;
  }
  for (int b = 0; b < 8; b++) at[b] = low >> 8 * b, at[8 + b] = high >> 8 * b;
}

__device__ ulonglong2 load_pair(const unsigned char* at) {
  if ((u64)at % 16 == 0) return __ldcg((const ulonglong2*)at);
  ulonglong2 pair = {0, 0};
  for (int b = 0; b < 8; b++) pair.x |= (u64)__ldcg(at + b) << 8 * b, pair.y |= (u64)__ldcg(at + 8 + b) << 8 * b;
  return pair;
}

// Writes the pattern to each slot. blockIdx.y is the index of the slot.
extern "C" __global__ void ferry_fill(PatternArgs a) {
  Key key(a.series, a.first_message + blockIdx.y);
  unsigned char* slot = (unsigned char*)(a.base + blockIdx.y * a.stride);
  if (a.delay)
    for (u64 since = clock64(); clock64() - since < a.delay;) {}
  for (u64 i = blockIdx.x * (u64)blockDim.x + threadIdx.x; i < a.stride / 16; i += gridDim.x * (u64)blockDim.x)
    store_pair(slot + 16 * i, key.word(2 * i) ^ a.invert, key.word(2 * i + 1) ^ a.invert);
}

// Waits for the host to set the flag at `gate`, and returns whether it did so before the timeout.
__device__ bool gate_opens(u64 gate) {
  u64 open = 0;
  if (threadIdx.x == 0)
    for (u64 since = clock64(); !open && clock64() - since < GATE_TIMEOUT;)
      asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(open) : "l"(gate) : "memory");
  return __syncthreads_or(open != 0);
}

// Checks the slots backwards from the last byte of the last slot, to catch a copy that is still in progress. With a
// gate, it checks only the last 16 bytes times the number of threads in a block.
extern "C" __global__ void ferry_check(PatternArgs a) {
  u64 s = gridDim.y - 1 - blockIdx.y, pairs = a.stride / 16;
  Key key(a.series, a.first_message + s);
  const unsigned char* slot = (const unsigned char*)(a.base + s * a.stride);
  u64 first = 0, actual = 0, end = 0, bad_bytes = 0;
  auto compare = [&](u64 index, u64 got) {
    u64 wrong = got ^ key.word(index) ^ guard_mask(index, a.len);
    if (!wrong) return;
    first = index;
    actual = got;
    end = max(end, index * 8 + 8 - __clzll(wrong) / 8);
    for (; wrong; wrong >>= 8) bad_bytes += (wrong & 0xFF) != 0;
  };
  if (a.gate && !gate_opens(a.gate)) return;
  u64 wanted = a.gate ? min(pairs, (u64)blockDim.x) : pairs;
  for (u64 i = blockIdx.x * (u64)blockDim.x + threadIdx.x; i < wanted; i += gridDim.x * (u64)blockDim.x) {
    u64 pair = pairs - 1 - i;
    ulonglong2 got = load_pair(slot + 16 * pair);
    compare(2 * pair + 1, got.y);
    compare(2 * pair, got.x);
  }
  if (!bad_bytes) return;
  SlotFinding* finding = (SlotFinding*)a.findings + s;
  for (int q = 0; q < 4; q++) atomicMax(&finding->first[q], ~first << 16 | (actual >> (16 * q) & 0xFFFF));
  atomicMax(&finding->end, end);
  if (atomicAdd(&finding->bad_bytes, bad_bytes) == 0) *(volatile u64*)a.failed = 1;
}
