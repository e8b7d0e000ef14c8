// A PMPI wrapper around a real MPI library, which damages its one-sided operations in the way that FAULTY_MPI names. The
// damage is done on the rank FAULTY_RANK (default: 0), in its operations from number FAULTY_FIRST (default: 1) to number
// FAULTY_LAST (default: the last). The CPU must be able to access the buffers.
//
//   drop         does not issue the operation
//   twice        issues it twice
//   flip         puts or accumulates a copy of the origin buffer with one bit flipped
//   overrun      moves one element too many
//   shift        accesses the target 64 bytes too far on, and moves 64 bytes less
//   stale        returns the data that the previous operation fetched
//   misfetch     flips one bit of the fetched data
//   scribble     changes the first byte of the origin buffer once the operation is complete
//   defer        delays a put until MPI_Win_unlock
//   always-swap  lets MPI_Compare_and_swap store its value whatever the comparison gives
//   unsupported  fails with MPI_ERR_UNSUPPORTED_OPERATION
//   error        fails with MPI_ERR_INTERN
//   slow         sleeps for 0.1 s before each operation
//   stop         raises SIGSTOP
//   no-window    reports an error after MPI_Win_allocate has succeeded
//   trace        prints the calls on each window when it is freed, on every rank

#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// ferrybench marks a run as NOT A RESULT if a library that it loads exports this symbol.
const char ferrybench_stand_in = 1;

enum { MAX_BYTES = 1 << 16, SHIFT = 64 };

// The arguments of an operation that the faults change.
typedef struct {
  unsigned char *origin, *fetched;
  int count, bytes;
  MPI_Aint target;
  // The number of times that the operation is issued, and the error to return instead.
  int times, error;
} Operation;

static int operations;
static char trace[1 << 12];
// The latest operation, until a synchronization call has completed it.
static Operation pending;
// The arguments of a put that has been deferred.
static struct {
  Operation operation;
  MPI_Datatype type;
} deferred;

static int number(const char* variable, int otherwise) { return getenv(variable) ? atoi(getenv(variable)) : otherwise; }

static int is_fault(const char* name) { return getenv("FAULTY_MPI") && strcmp(getenv("FAULTY_MPI"), name) == 0; }

static int rank(void) {
  int value;
  PMPI_Comm_rank(MPI_COMM_WORLD, &value);
  return value;
}

// Returns whether the current operation has this fault on this rank.
static int here(const char* name) {
  return is_fault(name) && rank() == number("FAULTY_RANK", 0) && operations >= number("FAULTY_FIRST", 1) &&
         operations <= number("FAULTY_LAST", operations);
}

static void record(const char* call) {
  size_t used = strlen(trace);
  if (is_fault("trace")) snprintf(trace + used, sizeof trace - used, " %s", call);
}

// Counts an operation, and returns its arguments with the faults that come before it.
static Operation begin(const char* call, const void* origin, void* fetched, int count, MPI_Datatype type, MPI_Aint target) {
  static unsigned char flipped[MAX_BYTES];
  int size;
  PMPI_Type_size(type, &size);
  record(call);
  operations++;
  Operation operation = pending = (Operation){(unsigned char*)origin, fetched, count, count * size, target, 1, MPI_SUCCESS};
  if (here("drop")) operation.times = 0;
  if (here("twice")) operation.times = 2;
  if (here("overrun")) operation.count++;
  if (here("shift")) operation.target += SHIFT, operation.count -= SHIFT / size;
  if (here("flip") && operation.bytes <= MAX_BYTES) {
    operation.origin = memcpy(flipped, origin, operation.bytes);
    flipped[operation.bytes / 2] ^= 16;
  }
  if (here("unsupported")) operation.error = MPI_ERR_UNSUPPORTED_OPERATION;
  if (here("error")) operation.error = MPI_ERR_INTERN;
  if (here("slow")) usleep(100000);
  if (here("stop")) raise(SIGSTOP);
  return operation;
}

// Injects the faults that come after an operation, once the synchronization `call` has returned `status`.
static int complete(const char* call, int status) {
  static unsigned char previous[MAX_BYTES];
  record(call);
  if (pending.fetched && pending.bytes <= MAX_BYTES) {
    if (here("stale")) memcpy(pending.fetched, previous, pending.bytes);
    if (here("misfetch")) pending.fetched[pending.bytes / 2] ^= 16;
    memcpy(previous, pending.fetched, pending.bytes);
  }
  if (pending.origin && here("scribble")) pending.origin[0] ^= 1;
  pending = (Operation){0};
  return status;
}

#define ISSUE(operation, call)                                    \
  while (operation.times-- > 0 && operation.error == MPI_SUCCESS) \
    operation.error = call;                                       \
  return operation.error

int MPI_Put(const void* origin, int count, MPI_Datatype type, int peer, MPI_Aint target, int target_count,
            MPI_Datatype target_type, MPI_Win window) {
  Operation o = begin("put", origin, NULL, count, type, target);
  if (here("defer")) deferred.operation = o, deferred.type = type, o.times = 0;
  ISSUE(o, PMPI_Put(o.origin, o.count, type, peer, o.target, o.count, target_type, window));
}

int MPI_Get(void* origin, int count, MPI_Datatype type, int peer, MPI_Aint target, int target_count,
            MPI_Datatype target_type, MPI_Win window) {
  Operation o = begin("get", origin, origin, count, type, target);
  ISSUE(o, PMPI_Get(origin, o.count, type, peer, o.target, o.count, target_type, window));
}

int MPI_Accumulate(const void* origin, int count, MPI_Datatype type, int peer, MPI_Aint target, int target_count,
                   MPI_Datatype target_type, MPI_Op op, MPI_Win window) {
  Operation o = begin("acc", origin, NULL, count, type, target);
  ISSUE(o, PMPI_Accumulate(o.origin, o.count, type, peer, o.target, o.count, target_type, op, window));
}

int MPI_Get_accumulate(const void* origin, int count, MPI_Datatype type, void* result, int result_count,
                       MPI_Datatype result_type, int peer, MPI_Aint target, int target_count, MPI_Datatype target_type,
                       MPI_Op op, MPI_Win window) {
  Operation o = begin("get_acc", origin, result, count, type, target);
  ISSUE(o, PMPI_Get_accumulate(o.origin, o.count, type, result, o.count, result_type, peer, o.target, o.count,
                               target_type, op, window));
}

int MPI_Fetch_and_op(const void* origin, void* result, MPI_Datatype type, int peer, MPI_Aint target, MPI_Op op,
                     MPI_Win window) {
  Operation o = begin("fop", origin, result, 1, type, target);
  ISSUE(o, PMPI_Fetch_and_op(o.origin, result, type, peer, o.target, op, window));
}

int MPI_Compare_and_swap(const void* origin, const void* compare, void* result, MPI_Datatype type, int peer,
                         MPI_Aint target, MPI_Win window) {
  Operation o = begin("cas", origin, result, 1, type, target);
  if (here("always-swap")) return PMPI_Fetch_and_op(origin, result, type, peer, target, MPI_REPLACE, window);
  ISSUE(o, PMPI_Compare_and_swap(o.origin, compare, result, type, peer, o.target, window));
}

int MPI_Win_lock(int lock, int peer, int assertion, MPI_Win window) {
  if (peer != rank()) record(lock == MPI_LOCK_SHARED ? "shared" : lock == MPI_LOCK_EXCLUSIVE ? "exclusive" : "?");
  return PMPI_Win_lock(lock, peer, assertion, window);
}

int MPI_Win_unlock(int peer, MPI_Win window) {
  Operation o = deferred.operation;
  if (peer == rank()) return PMPI_Win_unlock(peer, window);
  if (o.times) PMPI_Put(o.origin, o.count, deferred.type, peer, o.target, o.count, deferred.type, window);
  deferred.operation.times = 0;
  return complete("unlock", PMPI_Win_unlock(peer, window));
}

int MPI_Win_unlock_all(MPI_Win window) { return complete("unlock_all", PMPI_Win_unlock_all(window)); }
int MPI_Win_flush(int peer, MPI_Win window) { return complete("flush", PMPI_Win_flush(peer, window)); }
int MPI_Win_flush_local(int peer, MPI_Win window) { return complete("flush_local", PMPI_Win_flush_local(peer, window)); }
int MPI_Win_fence(int assertion, MPI_Win window) { return complete("fence", PMPI_Win_fence(assertion, window)); }
int MPI_Win_complete(MPI_Win window) { return complete("complete", PMPI_Win_complete(window)); }
int MPI_Win_lock_all(int assertion, MPI_Win window) { return record("lock_all"), PMPI_Win_lock_all(assertion, window); }
int MPI_Win_wait(MPI_Win window) { return record("wait"), PMPI_Win_wait(window); }

int MPI_Win_post(MPI_Group group, int assertion, MPI_Win window) {
  return record("post"), PMPI_Win_post(group, assertion, window);
}

int MPI_Win_start(MPI_Group group, int assertion, MPI_Win window) {
  return record("start"), PMPI_Win_start(group, assertion, window);
}

int MPI_Win_create(void* base, MPI_Aint size, int unit, MPI_Info info, MPI_Comm comm, MPI_Win* window) {
  return record("create"), PMPI_Win_create(base, size, unit, info, comm, window);
}

int MPI_Win_create_dynamic(MPI_Info info, MPI_Comm comm, MPI_Win* window) {
  return record("dynamic"), PMPI_Win_create_dynamic(info, comm, window);
}

int MPI_Win_allocate(MPI_Aint size, int unit, MPI_Info info, MPI_Comm comm, void* base, MPI_Win* window) {
  int status = PMPI_Win_allocate(size, unit, info, comm, base, window);
  record("allocate");
  return is_fault("no-window") && rank() == number("FAULTY_RANK", 0) ? MPI_ERR_NO_MEM : status;
}

int MPI_Win_free(MPI_Win* window) {
  if (is_fault("trace")) fprintf(stderr, "rank %d:%s free\n", rank(), trace);
  trace[0] = 0;
  return PMPI_Win_free(window);
}
