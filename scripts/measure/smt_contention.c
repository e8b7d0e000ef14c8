// Shows how often an x86-64 CPU shares its core with another hardware thread, which a virtual machine cannot see.
// It times independent additions, which compete with the other thread for the core, against dependent multiplications,
// which depend only on the clock rate. Each output row covers 2 ms since the start.
// Build: cc -O2 smt_contention.c -o smt_contention
// Run it on an idle CPU, as in `taskset -c 2 ./smt_contention`, and average many runs.
#include <stdio.h>
#include <time.h>
#include <x86intrin.h>

enum { INTERVALS = 200, INTERVAL_MS = 2 };
// On a Xeon core without other load, the additions take about 1.07 times as long as the multiplications.
static const double SLOW_RATIO = 1.17;

static unsigned long ticks(void) {
  _mm_lfence();
  unsigned long now = __rdtsc();
  _mm_lfence();
  return now;
}

static double milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static int additions_are_slow(void) {
  unsigned long a = 3, b = 3, c = 3, d = 3, rounds = 30, start = ticks();
  __asm__ volatile("1: .rept 10; imul %0, %0; .endr; dec %1; jnz 1b" : "+r"(a), "+r"(rounds));
  unsigned long middle = ticks();
  rounds = 90;
  __asm__ volatile("1: .rept 10; add %4, %0; add %4, %1; add %4, %2; add %4, %3; .endr; dec %4; jnz 1b"
                   : "+r"(a), "+r"(b), "+r"(c), "+r"(d), "+r"(rounds));
  return ticks() - middle > SLOW_RATIO * (middle - start);
}

int main(void) {
  static int samples[INTERVALS], slow[INTERVALS];
  double start = milliseconds();
  for (int interval; (interval = (milliseconds() - start) / INTERVAL_MS) < INTERVALS; samples[interval]++)
    slow[interval] += additions_are_slow();
  puts("start_ms,slow_percent");
  // An interval without samples is one in which the CPU did not run at all.
  for (int interval = 0; interval < INTERVALS; interval++)
    printf("%d,%d\n", interval * INTERVAL_MS, samples[interval] ? 100 * slow[interval] / samples[interval] : 100);
}
