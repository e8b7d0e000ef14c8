// Kernels that write and check the data of collective and one-sided calls. The data must match the Rust type
// `ContentsJob`, and src/cuda/abi.rs mirrors the argument structs.

#include "pattern.cuh"

enum Kind : u64 { BLOCKS, CONTRIBUTION, SUM };

struct ContentsJob {
  u64 address, len, kind, key, start;
  u64 poison, kept_block;
  u64 block_len, sender, sender_step, receiver, receiver_step;
  u64 ranks, contributors, units, is_float;
};

// blockIdx.y is the index of a block's job.
struct ContentsArgs {
  ContentsJob jobs[24];
  u64 first_wrong;  // For ferry_check_contents: the address of a device word for ~(job << 56 | offset << 8 | byte).
  u64 failed;       // For ferry_check_contents: the address of a host flag that is set on any mismatch.
};

__device__ u64 hash(u64 key, u64 index) { return mix(key + (index + 1) * GOLDEN); }

// Returns the sum of the first `count` contributions to word `index`.
__device__ u64 partial_sum(const ContentsJob& job, u64 count, u64 index) {
  u64 below_unit = job.units - (job.units >> (__ffsll(job.units) - 1));
  return count == 0 ? 0 : count * job.units + (hash(hash(job.key, count), index) & below_unit);
}

__device__ u64 reduction_word(const ContentsJob& job, u64 index) {
  u64 word = partial_sum(job, job.contributors, index);
  if (job.kind == CONTRIBUTION) {
    u64 turn = job.contributors == job.ranks ? 0 : (job.key >> 32) + index * job.contributors;
    u64 place = (job.sender + turn) % job.ranks;
    word = place < job.contributors ? partial_sum(job, place + 1, index) - partial_sum(job, place, index) : 0;
  }
  if (!job.is_float) return word;
  return (u64)__float_as_uint((float)(u32)(word >> 32)) << 32 | __float_as_uint((float)(u32)word);
}

__device__ unsigned char expected_byte(const ContentsJob& job, u64 offset) {
  u64 block = offset < job.block_len ? 0 : offset / job.block_len, at = job.start + offset - block * job.block_len;
  u64 sender = job.sender + block * job.sender_step, receiver = job.receiver + block * job.receiver_step;
  u64 word = job.kind == BLOCKS ? hash(hash(hash(job.key, sender), receiver), at / 8) : reduction_word(job, at / 8);
  return (block == job.kept_block ? word : word ^ job.poison) >> at % 8 * 8;
}

// Calls `visit` with each byte offset of a job that belongs to this thread, starting with the last.
template <class Visit>
__device__ void for_each_byte(const ContentsJob& job, Visit visit) {
  for (u64 i = blockIdx.x * (u64)blockDim.x + threadIdx.x; i < job.len; i += gridDim.x * (u64)blockDim.x)
    visit(job.len - 1 - i);
}

extern "C" __global__ void ferry_fill_contents(const __grid_constant__ ContentsArgs a) {
  const ContentsJob& job = a.jobs[blockIdx.y];
  for_each_byte(job, [&](u64 offset) { ((unsigned char*)job.address)[offset] = expected_byte(job, offset); });
}

extern "C" __global__ void ferry_check_contents(const __grid_constant__ ContentsArgs a) {
  const ContentsJob& job = a.jobs[blockIdx.y];
  u64 wrong = 0;
  for_each_byte(job, [&](u64 offset) {
    unsigned char actual = __ldcg((const unsigned char*)job.address + offset);
    if (actual != expected_byte(job, offset)) wrong = ~((u64)blockIdx.y << 56 | offset << 8 | actual);
  });
  if (!wrong) return;
  atomicMax((u64*)a.first_wrong, wrong);
  *(volatile u64*)a.failed = 1;
}

// Keeps one SM busy for the given time, as the computation that a nonblocking collective is to overlap.
extern "C" __global__ void ferry_spin(u64 nanoseconds) {
  u64 start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < nanoseconds);
}
