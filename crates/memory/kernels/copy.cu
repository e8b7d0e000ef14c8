// A persistent kernel that copies messages and then updates a completion counter in host memory.
// src/device/command_queue.rs is the host side of the protocol, and src/cuda/abi.rs mirrors the shared definitions.
//
// Each word of a command has a tag in its top byte, so a single read both detects a command and proves that it is
// complete. That read needs no fence, because the loads after it are uncached and take their addresses from it.
//
// A read across PCIe takes about 1 us, and a command that is written just after it would wait as long for the next.
// Several warps of block 0 therefore poll in turn, each its own copy of the command, because reads of one address are
// serialized. The warp that sees a command first executes it: alone if it is short, with the block's other warps if it
// is up to 32 KiB, and with the other blocks if it is longer.
//
// The kernel serves up to two queues, each of one command at a time. Their commands lie in adjacent cache lines, so two
// processes can write them, and one read across PCIe fetches both.

#include "tiles.cuh"

// The words of a command. VALUE is stored in the completion counter when the copy is complete. With INLINE_TO_HOST, it
// is the tag of the words in the mailbox instead.
enum Field { DST, LEN, VALUE, SRC, COUNT, DST_STRIDE, SRC_STRIDE, FIELDS };

// Flags in the upper bits of the LEN word.
constexpr u64 INLINE_TO_DEVICE = 1ull << 55;  // The payload is in the words from SRC on, seven bytes in each.
constexpr u64 INLINE_TO_HOST = 1ull << 54;    // The payload goes to the mailbox in such words, and the host unpacks it.
constexpr u64 SMALL_TILES = 1ull << 53;       // Keep few loads in flight: loads of one host address are serialized.
constexpr u64 SECOND_QUEUE = 1ull << 52;      // Use the counter and the mailbox of queue 1 instead of queue 0.
constexpr u64 LENGTH = SECOND_QUEUE - 1, UNTAGGED = ~0ull >> 8;

constexpr u32 POLLERS = 4, QUEUES = 2, QUEUE_WORDS = FIELDS + 1;
// The clock cycles from the end of a command to the first poll. The reply to a message cannot be written sooner, and a
// poll that is too early delays that warp's next one. For a command in the relay, the cycles count from the time
// when block 0 sees that the copy is done, which is during the last fence.
constexpr u32 FIRST_POLL_CYCLES = 300, POLL_SPACING_CYCLES = 300;
// After this many cycles without a command, one warp polls and pauses between its reads, which would otherwise slow a
// transfer by the copy engine. A pause is at most 1/32 of the time that the kernel has waited.
constexpr u64 SLOW_POLL_CYCLES = 200000, MAX_PAUSE_CYCLES = 16000;

// Pinned host memory through which the host and block 0 communicate.
struct Doorbell {
  struct {
    // In the last word of the first queue's first copy, the host writes the number of the launch that must exit.
    u64 commands[QUEUES * QUEUE_WORDS];
    u64 padding[16];
  } copies[POLLERS];
  u64 mailboxes[QUEUES][16];  // Each has four words, in its own cache line.
  u64 ended;                  // The kernel writes launch << 16 | its tags when it exits.
};

// Device memory through which block 0 passes commands to the worker blocks. The host zeroes it once.
struct Relay {
  u64 command[FIELDS];
  u64 serial;  // The sequence number of the command, with a tag like the other words.
  u64 stop;
  u64 padding[23];
  u64 done;  // The sequence number of the last command whose bytes have all been stored.
  u64 more_padding[15];
  u32 arrived;
};

// Byte n of `tags` is the tag of the last command of queue n that was executed. `launch` numbers the launches from 1.
struct ResidentArgs { u64 doorbell, relay, counters[QUEUES], queues, tags, launch, idle_cycles; };

// The state that the warps of block 0 share.
struct Dispatch {
  u32 claimed, finished;  // How often a warp has claimed and finished commands in this launch, modulo 2^31.
  u32 tags;               // As in ResidentArgs.
  u64 serial;             // The sequence number of the last command in the relay.
  u64 command[FIELDS];    // The command for the copying warps of block 0. A COUNT of 0 makes them exit.
  u32 has_second;         // Whether the second queue's command arrived together with the one that is being executed.
  u64 second[QUEUE_WORDS];
};
constexpr u32 EXITING = ~0u;  // The last value of `claimed`.

__device__ u64 load(const u64* p) { return *(const volatile u64*)p; }
__device__ void store(u64* p, u64 v) { *(volatile u64*)p = v; }
__device__ u64 field(u64 word, u32 lane) { return __shfl_sync(ALL_LANES, word, lane) & UNTAGGED; }
__device__ u64* counter(const ResidentArgs& a, u64 len) {
  return (u64*)(len & SECOND_QUEUE ? a.counters[1] : a.counters[0]);
}

// An observer on the host or on any GPU that sees a store after this fence also sees the stores before it.
__device__ void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
// Orders stores like fence_system, but only for observers on this GPU.
__device__ void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Synchronizes the threads of a block that copy, which are its first THREADS.
__device__ void sync_copiers() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }
// Synchronizes the threads of block 0 that copy with the polling warp that has claimed a command.
__device__ void sync_with_poller() { asm volatile("bar.sync 2, %0;" ::"n"(THREADS + WARP) : "memory"); }

// The longest message, and the most messages, that copy_short_messages copies.
constexpr u32 SHORT_BYTES = WARP * 16, SHORT_COUNT = THREADS / WARP * UNROLL;

// Copies a batch of short messages that are aligned to 16 bytes. Each message has a whole warp to itself, because the
// hardware would merge the accesses of two lanes to one address.
__device__ void copy_short_messages(const u64* order) {
  u32 lane = threadIdx.x % WARP, len = order[LEN], count = order[COUNT], edge_at = (len & ~15) + lane;
  auto for_each_message = [&](Field base, Field stride, auto access) {
#pragma unroll
    for (u32 k = 0, message = threadIdx.x / WARP; k < UNROLL; k++, message += THREADS / WARP)
      if (message < count) access(k, (char*)(order[base] + message * order[stride]));
  };
  if (lane < len / 16) {
    uint4 held[UNROLL];
    for_each_message(SRC, SRC_STRIDE, [&](u32 k, char* from) { held[k] = __ldcv((const uint4*)from + lane); });
    for_each_message(DST, DST_STRIDE, [&](u32 k, char* to) { __stcg((uint4*)to + lane, held[k]); });
  }
  if (edge_at < len) {
    char held[UNROLL];
    for_each_message(SRC, SRC_STRIDE, [&](u32 k, char* from) { held[k] = __ldcv(from + edge_at); });
    for_each_message(DST, DST_STRIDE, [&](u32 k, char* to) { __stcg(to + edge_at, held[k]); });
  }
}

// The loop of the copying warps of block 0: executes the commands that a polling warp passes to them.
__device__ void assist_pollers(const u64* order) {
  for (;; sync_with_poller()) {
    sync_with_poller();
    if (order[COUNT] == 0) return;
    if (order[COUNT] > 1) copy_short_messages(order);
    else copy_tile<THREADS>((char*)order[DST], (const char*)order[SRC], (u32)order[LEN], threadIdx.x);
  }
}

// Returns threadIdx.x in such a way that the compiler keeps no value derived from it in a register across a copy.
__device__ u32 reread_thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Executes one command in a polling warp, whose lanes hold its words. No warp polls the doorbell meanwhile, because
// the fence after the copy would wait behind those reads. Returns false if the worker blocks are still copying after
// the idle timeout. This block must then exit, because workers that are not scheduled yet may need its resources.
__device__ bool execute_command(const ResidentArgs& a, Dispatch& dispatch, u64 word) {
  Relay* relay = (Relay*)a.relay;
  u32 lane = reread_thread_index() % WARP;
  u64 dst = field(word, DST), len = field(word, LEN), value = field(word, VALUE), src = field(word, SRC);
  if (len & INLINE_TO_HOST) {
    u64 packed = value << 56;
#pragma unroll
    for (u32 k = 0; k < 7; k++)
      if (lane * 7 + k < (u32)len) packed |= (u64)__ldcv((const unsigned char*)src + lane * 7 + k) << 8 * k;
    if (lane < 4) store(((Doorbell*)a.doorbell)->mailboxes[(len & SECOND_QUEUE) != 0] + lane, packed);
    return true;
  }
  u64 count = field(word, COUNT), bytes = len & LENGTH;
  bool is_aligned = ((dst | src | field(word, DST_STRIDE) | field(word, SRC_STRIDE)) & 15) == 0;
  if (len & INLINE_TO_DEVICE) {
    char byte = field(word, SRC + lane / 7) >> lane % 7 * 8;
    if (lane < bytes) __stcg((char*)dst + lane, byte);
  } else if (count == 1 && bytes <= tile_bytes(WARP)) {
    copy_tile<WARP>((char*)dst, (const char*)src, bytes, lane);
  } else if (count == 1 ? bytes <= tile_bytes(THREADS) : is_aligned && bytes <= SHORT_BYTES && count <= SHORT_COUNT) {
    if (lane < FIELDS) dispatch.command[lane] = word & UNTAGGED;
    sync_with_poller();
    sync_with_poller();
  } else {
    u64 serial = dispatch.serial + 1;
    if (lane <= FIELDS) store((u64*)relay + lane, serial << 56 | (lane < FIELDS ? word & UNTAGGED : serial));
    __syncwarp();
    if (lane != 0) return true;
    dispatch.serial = serial;
    for (u64 since = clock64(); load(&relay->done) != serial;)
      if (clock64() - since > a.idle_cycles) return false;
    return true;
  }
  __syncwarp();
  if (lane != 0) return true;
  fence_system();
  store(counter(a, len), value);
  return true;
}

// Returns a counter of the Dispatch, with the same value in all lanes.
__device__ u32 peek(const volatile u32& counter) { return __shfl_sync(ALL_LANES, counter, 0); }

// Changes `claimed` from `executed` to `next`, unless another warp has changed it. Returns whether this warp did.
__device__ bool claim(Dispatch& dispatch, u32 executed, u32 next) {
  bool has_won = threadIdx.x % WARP == 0 && atomicCAS(&dispatch.claimed, executed, next) == executed;
  __threadfence_block();
  __syncwarp();
  return __any_sync(ALL_LANES, has_won);
}

// Makes the other warps and blocks exit, and tells the host the tags of the last commands.
__device__ void end_launch(const ResidentArgs& a, Dispatch& dispatch) {
  if (threadIdx.x % WARP == 0) {
    dispatch.command[COUNT] = 0;
    fence_system();
    store(&((Relay*)a.relay)->stop, a.launch);
    store(&((Doorbell*)a.doorbell)->ended, a.launch << 16 | *(volatile u32*)&dispatch.tags);
  }
  __syncwarp();
  sync_with_poller();
}

// Returns whether the lowest bits of `tagged`, one for each word of a command, are all set.
__device__ bool is_complete(u32 tagged) { return (~tagged & (1 << FIELDS) - 1) == 0; }

// Executes the command of each queue whose words have all arrived, and then gives up the warp's claim. `tagged` has a bit
// for each lane whose `word` has the tag of its queue's next command. The state is kept in shared memory, because the
// copies need all of the registers.
__device__ void execute_commands(const ResidentArgs& a, volatile Dispatch& dispatch, u64 word, u32 tagged) {
  u32 lane = threadIdx.x % WARP;
  if (lane / QUEUE_WORDS == 1) dispatch.second[lane % QUEUE_WORDS] = word;
  if (lane == 0) dispatch.has_second = is_complete(tagged) && is_complete(tagged >> QUEUE_WORDS);
  for (word = __shfl_down_sync(ALL_LANES, word, is_complete(tagged) ? 0 : QUEUE_WORDS);;) {
    if (lane == LEN) ((volatile unsigned char*)&dispatch.tags)[(word & SECOND_QUEUE) != 0] = word >> 56;
    bool is_done = execute_command(a, (Dispatch&)dispatch, word);
    __syncwarp();
    if (!__all_sync(ALL_LANES, is_done)) {
      dispatch.claimed = EXITING;
      return end_launch(a, (Dispatch&)dispatch);
    }
    if (!peek(dispatch.has_second)) break;
    word = dispatch.second[lane % QUEUE_WORDS];
    if (lane == 0) dispatch.has_second = false;
  }
  __threadfence_block();
  if (lane == 0) dispatch.finished = dispatch.claimed;
}

// The loop of a polling warp: executes commands until the host stops the kernel or the idle timeout expires.
__device__ void poll_doorbell(const ResidentArgs& a, Dispatch& dispatch) {
  for (u32 executed; (executed = peek(dispatch.claimed)) != EXITING;) {
    if (executed != peek(dispatch.finished)) continue;
    u32 thread = reread_thread_index(), lane = thread % WARP, poller = (thread - THREADS) / WARP;
    const u64* bell = ((Doorbell*)a.doorbell)->copies[poller].commands;
    bool reads = lane < a.queues * QUEUE_WORDS;
    u64 since = clock64(), due = FIRST_POLL_CYCLES + poller * POLL_SPACING_CYCLES;
    u32 tag = (peek(dispatch.tags) >> lane / QUEUE_WORDS * 8) + 1 & 0xFF;
    while (peek(dispatch.claimed) == executed) {
      u64 idle = __shfl_sync(ALL_LANES, clock64() - since, 0);
      if (idle < due) continue;
      u64 word = reads ? load(bell + lane) : 0;
      u32 tagged = __ballot_sync(ALL_LANES, reads && word >> 56 == tag);
      if (is_complete(tagged) || is_complete(tagged >> QUEUE_WORDS)) {
        u32 next = (executed + 1) & 0x7FFFFFFF;
        if (claim(dispatch, executed, next)) execute_commands(a, dispatch, word, tagged);
        break;
      } else if (poller == 0 && (field(word, FIELDS) == a.launch || idle > a.idle_cycles)) {
        if (claim(dispatch, executed, EXITING)) end_launch(a, dispatch);
      } else if (idle > SLOW_POLL_CYCLES) {
        due = poller == 0 ? idle + min(idle / 32, MAX_PAUSE_CYCLES) : ~0ull;
      }
    }
  }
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

// Copies this worker block's share of a command.
__device__ void copy_tiles(const ResidentArgs& a, const u64* order) {
  u32 block = blockIdx.x - 1, blocks = gridDim.x - 1;
  Tiling tiles(order[LEN] & LENGTH, order[COUNT], blocks, order[LEN] & SMALL_TILES);
  for (u64 index = block; index < tiles.total; index += blocks) {
    auto [message, at, bytes] = tiles[index];
    copy_tile<THREADS>((char*)(order[DST] + message * order[DST_STRIDE] + at),
                       (const char*)(order[SRC] + message * order[SRC_STRIDE] + at), bytes, threadIdx.x);
  }
  // Each block releases its bytes to the other blocks with a fence, and then counts its arrival. The count is a relaxed
  // atomic, so the last block needs a fence after it to acquire those bytes. That fence has system scope, and
  // so it also releases them to whoever sees the counter.
  u32 busy = (u32)min((u64)blocks, tiles.total);
  sync_copiers();
  if (threadIdx.x != 0 || block >= busy) return;
  Relay* relay = (Relay*)a.relay;
  if (busy > 1) {
    fence_gpu();
    if (atomicInc(&relay->arrived, busy - 1) != busy - 1) return;
  }
  store(&relay->done, order[FIELDS]);
  fence_system();
  store(counter(a, order[LEN]), order[VALUE]);
}

// The loop of a worker block: executes the commands from the relay until block 0 has exited.
__device__ void follow(const ResidentArgs& a) {
  __shared__ u64 orders[2][FIELDS + 1];
  for (u64 seen = load(&((Relay*)a.relay)->done), turn = 0;; turn ^= 1) {
    if (threadIdx.x < WARP) wait_for_command(a, seen, orders[turn]);
    sync_copiers();
    seen = orders[turn][FIELDS];
    if (!seen) return;
    copy_tiles(a, orders[turn]);
  }
}

// Executes one command at a time until the host stops it or the idle timeout expires. It needs at least two blocks of
// THREADS + POLLERS * WARP threads. The bounds limit a thread to 72 registers, which leaves room for a check kernel
// beside two of these blocks. With 64, registers spill, and reloading them after a fence adds 0.2 us to each command.
extern "C" __global__ void __launch_bounds__(448, 2) ferry_resident(ResidentArgs a) {
  __shared__ Dispatch dispatch;
  if (blockIdx.x != 0) {
    if (threadIdx.x < THREADS) follow(a);
    return;
  }
  if (threadIdx.x == 0) dispatch = {0, 0, (u32)a.tags, load(&((Relay*)a.relay)->done)};
  __syncthreads();
  if (threadIdx.x < THREADS) assist_pollers(dispatch.command);
  else poll_doorbell(a, dispatch);
}
