// A wrapper around the NCCL library that FAULTY_NCCL_LIBRARY names (default: libnccl.so.2), which may be real or
// emulated. Its damage is enqueued on the call's stream, and can be captured in a graph. It needs no CUDA headers:
//
//   cc -shared -fPIC -o libfaulty-nccl.so faulty.c -ldl
//
// FAULTY_NCCL names the fault:
//
//   flip         flips a bit in the middle of the receive buffer
//   swap         swaps the first two quarters of the last block of the receive buffer
//   swap-blocks  swaps the first two blocks of the receive buffer
//   stale        returns the result of the previous call, if that had the same size
//   overrun      writes four bytes after the receive buffer
//   scribble     writes four bytes at the start of the send buffer
//   drop, twice  contributes zeroes to a sum, or twice its input
//   skip         returns at once on every rank
//   local        on every rank, copies the first block of the input to the output, and does not communicate
//   error        returns ncclSystemError
//   async-error  makes the call, after which ncclCommGetAsyncError reports ncclRemoteError
//   hang, exit   blocks forever, or exits with status 0
//   crash, kill, stop   raises SIGSEGV, SIGKILL or SIGSTOP
//
// These variables select the calls that have the fault:
//
//   FAULTY_RANK       the rank in its communicator (default: the last)
//   FAULTY_MIN_BYTES  the smallest block that counts as a call (default: 5, which leaves out a barrier of one float)
//   FAULTY_CALL       the call's number, from 1 (default: all). The sends to each peer and the receives from each peer
//                     are counted separately. A captured call is counted once, and has its fault in every replay.
//   FAULTY_WHEN       overlap:  the previous call is incomplete, or is in the same group or graph
//                     offset:   an earlier call of this size had its receive buffer at a lower address
//                     graph:    the call is captured
//                     in-place: the send and receive buffers overlap
//                     init:     instead of a call, the creation of the communicator fails, hangs or ends the process

#include <dlfcn.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// ferrybench marks a run as NOT A RESULT if a library that it loads exports this symbol.
const char ferrybench_stand_in = 1;

enum { SYSTEM_ERROR = 2, INVALID_USAGE = 5, REMOTE_ERROR = 6, SUM = 0, HOST_IMMEDIATE = 1 };
enum { CUDA_NOT_READY = 600, HOST_ALLOC_PORTABLE = 1, EVENT_DISABLE_TIMING = 2 };
// Only the first WINDOW bytes of a longer range are swapped or made stale.
enum { WINDOW = 1 << 20, MAX_COMMS = 256, DATATYPES = 12 };

// The size of each datatype, and the bits of its values 1 and 2.
static const struct {
  size_t bytes;
  uint64_t one, two;
} datatypes[DATATYPES] = {
    {1, 1, 2}, {1, 1, 2}, {4, 1, 2}, {4, 1, 2}, {8, 1, 2}, {8, 1, 2},
    {2, 0x3C00, 0x4000}, {4, 0x3F800000, 0x40000000}, {8, 0x3FF0000000000000, 0x4000000000000000},
    {2, 0x3F80, 0x4000}, {1, 0x38, 0x40}, {1, 0x3C, 0x40},
};

typedef struct {
  char bytes[128];
} UniqueId;

// The history of a communicator's collectives, of its sends to one peer, or of its receives from one peer.
typedef struct {
  long calls;
  // The size and placement of the last call, and the lowest receive buffer since either has changed.
  size_t block;
  bool is_in_place;
  char* lowest;
} Sequence;

typedef struct {
  void *handle, *context;
  int rank, ranks, async_error;
  // The collectives, then the sends to each peer, then the receives from each peer.
  Sequence* sequences;
  // Page-locked host memory: a window for temporary data, and one that holds `saved_len` bytes of the last result.
  char *staging, *saved;
  size_t saved_len;
  // An event that is recorded after each call, and whether the last call was captured instead.
  void* last_call;
  bool was_captured;
  const char* last_sent;
} Comm;

// One rank's part of a call. Each buffer has a number of blocks, which is 0 if the rank does not use it.
typedef struct {
  Comm* comm;
  void* stream;
  const char* send;
  char* receive;
  size_t block;
  int send_blocks, receive_blocks;
  // Whether the call is large enough to count, and whether the variables other than FAULTY_RANK select it.
  bool counts, is_selected;
} Call;

static Comm comms[MAX_COMMS];
static int comm_count;
// The depth of the thread's group, and the calls whose damage has to wait for its end.
static _Thread_local int depth, pending_count;
static _Thread_local Call* pending;

static void require(bool condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "faulty.c: %s failed\n", what);
  abort();
}

static void* nccl_symbol(const char* name) {
  static void* library;
  const char* path = getenv("FAULTY_NCCL_LIBRARY");
  if (!library) library = dlopen(path ? path : "libnccl.so.2", RTLD_NOW);
  require(library, "loading NCCL");
  return dlsym(library, name);
}

static void* cuda_symbol(const char* name) {
  static void* library;
  // The emulator is installed under the first name only.
  if (!library) library = dlopen(getenv("FERRY_EMULATED_MACHINE") ? "libcuda.so" : "libcuda.so.1", RTLD_NOW);
  void* symbol = library ? dlsym(library, name) : NULL;
  require(symbol, name);
  return symbol;
}

// Calls a function of the wrapped library, which has the same type as the wrapper's function of that name.
#define NCCL(name, ...) (nccl_symbol(#name) ? ((__typeof__(&name))nccl_symbol(#name))(__VA_ARGS__) : INVALID_USAGE)
// Calls a function of the CUDA driver. CUDA also aborts the process if the call fails.
#define TRY_CUDA(name, ...) ((__typeof__(&name))cuda_symbol(#name))(__VA_ARGS__)
#define CUDA(name, ...) require(TRY_CUDA(name, __VA_ARGS__) == 0, #name)

int cuCtxGetCurrent(void** context);
int cuCtxSetCurrent(void* context);
int cuEventCreate(void** event, unsigned flags);
int cuEventQuery(void* event);
int cuEventRecord(void* event, void* stream);
int cuLaunchHostFunc(void* stream, void (*function)(void*), void* argument);
int cuMemcpyAsync(void* to, const void* from, size_t len, void* stream);
int cuMemHostAlloc(char** memory, size_t len, unsigned flags);
int cuMemsetD8Async(const void* to, unsigned char value, size_t len, void* stream);
int cuStreamIsCapturing(void* stream, int* status);

static long number(const char* variable, long otherwise) { return getenv(variable) ? atol(getenv(variable)) : otherwise; }
static bool is(const char* variable, const char* value) { return getenv(variable) && !strcmp(getenv(variable), value); }
static size_t min(size_t one, size_t other) { return one < other ? one : other; }
static bool is_faulty_rank(const Comm* comm) { return comm->rank == number("FAULTY_RANK", comm->ranks - 1); }

// Returns whether the call has this fault on any rank.
static bool anywhere(const Call* call, const char* fault) { return call->is_selected && is("FAULTY_NCCL", fault); }
// Returns whether the call has this fault on this rank.
static bool here(const Call* call, const char* fault) { return anywhere(call, fault) && is_faulty_rank(call->comm); }

static Comm* find(void* handle) {
  // The library may have reused the handle of a communicator that has been destroyed.
  int index = comm_count - 1;
  while (index >= 0 && comms[index].handle != handle) index--;
  require(index >= 0, "finding the communicator");
  return &comms[index];
}

// Makes the communicator's context current, and returns the previous one.
static void* enter_context(const Comm* comm) {
  void* previous;
  CUDA(cuCtxGetCurrent, &previous);
  CUDA(cuCtxSetCurrent, comm->context);
  return previous;
}

// Injects the faults of the process, and returns the status with which the function is to fail, or 0.
static int disrupt(void) {
  while (is("FAULTY_NCCL", "hang")) pause();
  if (is("FAULTY_NCCL", "exit")) exit(0);
  if (is("FAULTY_NCCL", "crash")) raise(SIGSEGV);
  if (is("FAULTY_NCCL", "kill")) raise(SIGKILL);
  if (is("FAULTY_NCCL", "stop")) raise(SIGSTOP);
  return is("FAULTY_NCCL", "error") ? SYSTEM_ERROR : 0;
}

static bool is_captured(const Call* call) {
  int status;
  CUDA(cuStreamIsCapturing, call->stream, &status);
  return status != 0;
}

static bool overlaps_previous(const Call* call) {
  for (int index = 0; index < pending_count; index++)
    if (pending[index].comm == call->comm && pending[index].receive_blocks > 0) return true;
  if (is_captured(call)) return call->comm->was_captured;
  return TRY_CUDA(cuEventQuery, call->comm->last_call) == CUDA_NOT_READY;
}

// Counts a call in its sequence, and decides whether the variables select it.
static void classify(Call* call, Sequence* sequence) {
  const char *send = call->send, *receive = call->receive;
  bool is_in_place = call->send_blocks == 0 ? send == receive
                                            : send < receive + call->block * call->receive_blocks &&
                                                  receive < send + call->block * call->send_blocks;
  if (sequence->block != call->block || sequence->is_in_place != is_in_place || receive < sequence->lowest)
    *sequence = (Sequence){sequence->calls, call->block, is_in_place, call->receive};
  sequence->calls++;
  call->is_selected = number("FAULTY_CALL", sequence->calls) == sequence->calls &&
                      (!getenv("FAULTY_WHEN") || (is("FAULTY_WHEN", "overlap") && overlaps_previous(call)) ||
                       (is("FAULTY_WHEN", "offset") && receive > sequence->lowest) ||
                       (is("FAULTY_WHEN", "graph") && is_captured(call)) || (is("FAULTY_WHEN", "in-place") && is_in_place));
}

static void copy(const Call* call, char* to, const char* from, size_t len) {
  if (len > 0 && to != from) CUDA(cuMemcpyAsync, to, from, len, call->stream);
}

// Injects the faults that come before a call. Returns whether to make the call, and otherwise sets its status.
static bool begin(Call* call, int sequence, int* status) {
  call->counts = call->block >= (size_t)number("FAULTY_MIN_BYTES", 5);
  if (!call->counts) return true;
  // The faulty rank gets ahead of the others, so its calls overlap even if NCCL completes them faster than they are made.
  if (is("FAULTY_WHEN", "overlap") && !is_faulty_rank(call->comm)) usleep(2000);
  void* context = enter_context(call->comm);
  classify(call, &call->comm->sequences[sequence]);
  if (anywhere(call, "local") && call->send_blocks > 0 && call->receive_blocks > 0)
    copy(call, call->receive, call->send, call->block);
  CUDA(cuCtxSetCurrent, context);
  if (here(call, "async-error")) call->comm->async_error = REMOTE_ERROR;
  *status = call->is_selected && is_faulty_rank(call->comm) ? disrupt() : 0;
  return *status == 0 && !anywhere(call, "skip") && !anywhere(call, "local");
}

static void flip_on_host(void* byte) { *(char*)byte ^= 4; }

static void flip(const Call* call, char* byte) {
  copy(call, call->comm->staging, byte, 1);
  CUDA(cuLaunchHostFunc, call->stream, flip_on_host, call->comm->staging);
  copy(call, byte, call->comm->staging, 1);
}

// Swaps two adjacent ranges of `len` bytes.
static void swap(const Call* call, char* first, size_t len) {
  copy(call, call->comm->staging, first, min(len, WINDOW));
  copy(call, first, first + len, min(len, WINDOW));
  copy(call, first + len, call->comm->staging, min(len, WINDOW));
}

// Saves a result of `len` bytes for the next call. If this call has the fault, it gets the previous result instead.
static void delay_result(const Call* call, size_t len) {
  Comm* comm = call->comm;
  copy(call, comm->staging, call->receive, min(len, WINDOW));
  bool is_stale = here(call, "stale") && comm->saved_len == len;
  if (is_stale) copy(call, call->receive, comm->saved, min(len, WINDOW));
  // The windows change roles, because CUDA makes a copy between them synchronous, and no calls would overlap.
  char* previous = comm->saved;
  comm->saved = comm->staging, comm->staging = previous;
  comm->saved_len = len;
}

// Enqueues the damage that comes after a call.
static void damage(const Call* call) {
  Comm* comm = call->comm;
  void* context = enter_context(comm);
  size_t len = call->block * call->receive_blocks;
  if (len > 0) {
    if (here(call, "flip")) flip(call, call->receive + len / 2);
    if (here(call, "swap")) swap(call, call->receive + len - call->block, call->block / 4);
    if (here(call, "swap-blocks") && call->receive_blocks > 1) swap(call, call->receive, call->block);
    if (here(call, "overrun")) CUDA(cuMemsetD8Async, call->receive + len, 0x5A, 4, call->stream);
    if (is("FAULTY_NCCL", "stale") && is_faulty_rank(comm)) delay_result(call, len);
  }
  if (here(call, "scribble") && call->send_blocks > 0)
    CUDA(cuMemsetD8Async, call->send, 0x5A, min(call->block, 4), call->stream);
  comm->was_captured = is_captured(call);
  if (is("FAULTY_WHEN", "overlap") && !comm->was_captured) CUDA(cuEventRecord, comm->last_call, call->stream);
  CUDA(cuCtxSetCurrent, context);
}

// Enqueues the damage of a call that has been made, or defers it until its group has been launched. Returns `status`.
static int end(const Call* call, int status) {
  if (status != 0 || !call->counts) return status;
  if (depth == 0) {
    damage(call);
  } else {
    pending = realloc(pending, (pending_count + 1) * sizeof *pending);
    require(pending, "realloc");
    pending[pending_count++] = *call;
  }
  return 0;
}

// These functions are forwarded unchanged.
#define FORWARD(name, parameters, ...) \
  int name parameters { return NCCL(name, __VA_ARGS__); }
FORWARD(ncclGetVersion, (int* version), version)
FORWARD(ncclGetUniqueId, (UniqueId* id), id)
FORWARD(ncclCommDestroy, (void* comm), comm)
FORWARD(ncclCommAbort, (void* comm), comm)
FORWARD(ncclRedOpCreatePreMulSum, (int* op, void* scalar, int type, int where, void* comm), op, scalar, type, where, comm)
FORWARD(ncclRedOpDestroy, (int op, void* comm), op, comm)
FORWARD(ncclMemAlloc, (void** memory, size_t len), memory, len)
FORWARD(ncclMemFree, (void* memory), memory)
FORWARD(ncclCommRegister, (void* comm, void* buffer, size_t len, void** handle), comm, buffer, len, handle)
FORWARD(ncclCommDeregister, (void* comm, void* handle), comm, handle)
FORWARD(ncclCommWindowRegister, (void* comm, void* buffer, size_t len, void** win, int flags), comm, buffer, len, win, flags)
FORWARD(ncclCommWindowDeregister, (void* comm, void* win), comm, win)

const char* ncclGetErrorString(int status) { return ((__typeof__(&ncclGetErrorString))nccl_symbol(__func__))(status); }
const char* ncclGetLastError(void* comm) { return ((__typeof__(&ncclGetLastError))nccl_symbol(__func__))(comm); }

int ncclCommGetAsyncError(void* comm, int* error) {
  int status = NCCL(ncclCommGetAsyncError, comm, error);
  if (status == 0 && *error == 0) *error = find(comm)->async_error;
  return status;
}

// Adds a communicator on the current context. Returns the status with which its creation is to fail, or 0.
static int begin_init(int ranks, int rank) {
  require(comm_count < MAX_COMMS, "adding a communicator");
  Comm* comm = &comms[comm_count++];
  *comm = (Comm){.rank = rank, .ranks = ranks, .sequences = calloc(1 + 2 * ranks, sizeof(Sequence))};
  require(comm->sequences, "calloc");
  CUDA(cuCtxGetCurrent, &comm->context);
  CUDA(cuMemHostAlloc, &comm->staging, 2 * WINDOW, HOST_ALLOC_PORTABLE);
  CUDA(cuEventCreate, &comm->last_call, EVENT_DISABLE_TIMING);
  comm->saved = comm->staging + WINDOW;
  return is("FAULTY_WHEN", "init") && is_faulty_rank(comm) ? disrupt() : 0;
}

// NCCL stores the handle before it returns, even within a group.
static int end_init(void** handle, int status) {
  if (status == 0) comms[comm_count - 1].handle = *handle;
  return status;
}

int ncclCommInitRank(void** handle, int ranks, UniqueId id, int rank) {
  int status = begin_init(ranks, rank);
  return status ? status : end_init(handle, NCCL(ncclCommInitRank, handle, ranks, id, rank));
}

int ncclCommInitRankConfig(void** handle, int ranks, UniqueId id, int rank, void* config) {
  int status = begin_init(ranks, rank);
  return status ? status : end_init(handle, NCCL(ncclCommInitRankConfig, handle, ranks, id, rank, config));
}

int ncclGroupStart(void) {
  depth++;
  return NCCL(ncclGroupStart);
}

int ncclGroupEnd(void) {
  int status = NCCL(ncclGroupEnd);
  if (depth == 0 || --depth > 0) return status;
  for (int index = 0; status == 0 && index < pending_count; index++) damage(&pending[index]);
  pending_count = 0;
  return status;
}

// Returns the operator for a reduction. For a sum with a fault, it is a new one that scales each rank's input.
static int scaling_op(const Call* call, int type, int op) {
  if (op != SUM || !(anywhere(call, "drop") || anywhere(call, "twice"))) return op;
  uint64_t factor = here(call, "drop") ? 0 : here(call, "twice") ? datatypes[type].two : datatypes[type].one;
  require(ncclRedOpCreatePreMulSum(&op, &factor, type, HOST_IMMEDIATE, call->comm->handle) == 0, "creating an operator");
  return op;
}

static size_t bytes(size_t count, int type) { return type >= 0 && type < DATATYPES ? count * datatypes[type].bytes : 0; }

// The body of a function with the parameters `send`, `receive`, `count`, `type`, `comm` and `stream`. The first three
// arguments may use `c`, which is the communicator, and the last may use `call`.
#define WRAP(sequence, send_blocks, receive_blocks, forwarded)                           \
  Comm* c = find(comm);                                                                  \
  Call call = {c, stream, send, receive, bytes(count, type), send_blocks, receive_blocks}; \
  int status;                                                                            \
  return begin(&call, sequence, &status) ? end(&call, forwarded) : status

int ncclAllReduce(const void* send, void* receive, size_t count, int type, int op, void* comm, void* stream) {
  WRAP(0, 1, 1, NCCL(ncclAllReduce, send, receive, count, type, scaling_op(&call, type, op), comm, stream));
}

int ncclReduce(const void* send, void* receive, size_t count, int type, int op, int root, void* comm, void* stream) {
  WRAP(0, 1, c->rank == root, NCCL(ncclReduce, send, receive, count, type, scaling_op(&call, type, op), root, comm, stream));
}

int ncclReduceScatter(const void* send, void* receive, size_t count, int type, int op, void* comm, void* stream) {
  WRAP(0, c->ranks, 1, NCCL(ncclReduceScatter, send, receive, count, type, scaling_op(&call, type, op), comm, stream));
}

int ncclBroadcast(const void* send, void* receive, size_t count, int type, int root, void* comm, void* stream) {
  WRAP(0, c->rank == root, 1, NCCL(ncclBroadcast, send, receive, count, type, root, comm, stream));
}

int ncclAllGather(const void* send, void* receive, size_t count, int type, void* comm, void* stream) {
  WRAP(0, 1, c->ranks, NCCL(ncclAllGather, send, receive, count, type, comm, stream));
}

int ncclAlltoAll(const void* send, void* receive, size_t count, int type, void* comm, void* stream) {
  WRAP(0, c->ranks, c->ranks, NCCL(ncclAlltoAll, send, receive, count, type, comm, stream));
}

int ncclGather(const void* send, void* receive, size_t count, int type, int root, void* comm, void* stream) {
  WRAP(0, 1, c->rank == root ? c->ranks : 0, NCCL(ncclGather, send, receive, count, type, root, comm, stream));
}

int ncclScatter(const void* send, void* receive, size_t count, int type, int root, void* comm, void* stream) {
  WRAP(0, c->rank == root ? c->ranks : 0, 1, NCCL(ncclScatter, send, receive, count, type, root, comm, stream));
}

int ncclSend(const void* send, size_t count, int type, int peer, void* comm, void* stream) {
  void* receive = NULL;
  find(comm)->last_sent = send;
  WRAP(1 + peer, 1, 0, NCCL(ncclSend, send, count, type, peer, comm, stream));
}

// A receive is in place if it has the buffer of the last send.
int ncclRecv(void* receive, size_t count, int type, int peer, void* comm, void* stream) {
  const void* send = find(comm)->last_sent;
  WRAP(1 + c->ranks + peer, 0, 1, NCCL(ncclRecv, receive, count, type, peer, comm, stream));
}
