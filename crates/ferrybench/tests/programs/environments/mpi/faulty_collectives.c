// A PMPI wrapper around a real MPI library, which damages its collectives in the way that FAULTY_MPI names. It wraps
// MPI_Allreduce, MPI_Iallreduce, MPI_Reduce_scatter, MPI_Alltoall, MPI_Bcast, MPI_Gather and MPI_Barrier. The damage is
// done on the rank FAULTY_RANK (default: the last), in its call number FAULTY_CALL (default: in all), to host buffers.
//
//   flip         flips a bit in the middle of the receive buffer
//   swap         swaps the first two quarters of the last block of the receive buffer
//   swap-blocks  swaps the first two blocks of the receive buffer
//   stale        returns the result of the previous call
//   overrun      inverts the byte after the receive buffer
//   scribble     changes the first byte of the send buffer after every call but the first two
//   skip         returns at once on every rank
//   local        on every rank, computes a sum of ints as if all ranks had this rank's input
//   drop, twice  contributes zeroes to a sum of ints, or twice its input
//   early        lets MPI_Barrier return at once on every rank
//   slow         sleeps for 100 ms before each call that moves data
//   kill, stop   raises SIGKILL or SIGSTOP in the first call with more than 4 KiB

#include <mpi.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// ferrybench marks a run as NOT A RESULT if a library that it loads exports this symbol.
const char ferrybench_stand_in = 1;

// The buffers of a call, in bytes. The receive buffer consists of blocks.
typedef struct {
  unsigned char *send, *receive;
  int block, blocks;
} Buffers;

static int calls;
static Buffers pending;

static int number(const char* variable, int otherwise) { return getenv(variable) ? atoi(getenv(variable)) : otherwise; }

static int world(int (*query)(MPI_Comm, int*)) {
  int value;
  query(MPI_COMM_WORLD, &value);
  return value;
}

static int bytes(int count, MPI_Datatype type) {
  int size;
  PMPI_Type_size(type, &size);
  return count * size;
}

// Returns whether the current call has this fault on all ranks.
static int everywhere(const char* name) {
  return getenv("FAULTY_MPI") && strcmp(getenv("FAULTY_MPI"), name) == 0 && number("FAULTY_CALL", calls) == calls;
}

// Returns whether the current call has this fault on this rank.
static int here(const char* name) {
  return everywhere(name) && world(PMPI_Comm_rank) == number("FAULTY_RANK", world(PMPI_Comm_size) - 1);
}

// Counts a call and injects the faults that come before it. Returns whether the call is to be made.
static int begin(Buffers b) {
  calls++;
  if (here("slow")) usleep(100000);
  if (b.block > 4096 && here("kill")) raise(SIGKILL);
  if (b.block > 4096 && here("stop")) raise(SIGSTOP);
  return !everywhere("skip");
}

static void swap(unsigned char* first, int len) {
  for (unsigned char* at = first; at < first + len; at++) {
    unsigned char saved = *at;
    *at = at[len], at[len] = saved;
  }
}

// Injects the faults that come after a call, and returns its status.
static int end(Buffers b, int status) {
  static unsigned char previous[1 << 16], current[1 << 16];
  int len = b.block * b.blocks;
  if (len > 0 && len <= (int)sizeof current) {
    memcpy(current, b.receive, len);
    if (here("stale") && calls > 1) memcpy(b.receive, previous, len);
    memcpy(previous, current, len);
  }
  if (len > 0 && here("flip")) b.receive[len / 2] ^= 4;
  if (len > 0 && here("swap")) swap(b.receive + len - b.block, b.block / 4);
  if (b.blocks > 1 && here("swap-blocks")) swap(b.receive, b.block);
  if (here("overrun")) b.receive[len] ^= 0xFF;
  if (here("scribble") && calls > 2) b.send[0] ^= 0x7F;
  return status;
}

// Returns the input of a sum of ints, which is a scaled copy if this rank has such a fault.
static const void* contribution(const void* send, int count) {
  static int scaled[1 << 14];
  if (!here("drop") && !here("twice")) return send;
  for (int at = 0; at < count; at++) scaled[at] = here("drop") ? 0 : 2u * ((const int*)send)[at];
  return scaled;
}

int MPI_Allreduce(const void* send, void* receive, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  Buffers b = {(void*)send, receive, bytes(count, type), 1};
  if (!begin(b)) return MPI_SUCCESS;
  if (!everywhere("local")) return end(b, PMPI_Allreduce(contribution(send, count), receive, count, type, op, comm));
  for (int at = 0; at < count; at++) ((int*)receive)[at] = (unsigned)world(PMPI_Comm_size) * ((const int*)send)[at];
  return MPI_SUCCESS;
}

int MPI_Iallreduce(const void* send, void* receive, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm,
                   MPI_Request* request) {
  pending = (Buffers){(void*)send, receive, bytes(count, type), 1};
  *request = MPI_REQUEST_NULL;
  return begin(pending) ? PMPI_Iallreduce(contribution(send, count), receive, count, type, op, comm, request) : MPI_SUCCESS;
}

int MPI_Wait(MPI_Request* request, MPI_Status* status) { return end(pending, PMPI_Wait(request, status)); }

int MPI_Reduce_scatter(const void* send, void* receive, const int counts[], MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  Buffers b = {(void*)send, receive, bytes(counts[world(PMPI_Comm_rank)], type), 1};
  return begin(b) ? end(b, PMPI_Reduce_scatter(send, receive, counts, type, op, comm)) : MPI_SUCCESS;
}

int MPI_Alltoall(const void* send, int count, MPI_Datatype type, void* receive, int received, MPI_Datatype as, MPI_Comm comm) {
  Buffers b = {(void*)send, receive, bytes(received, as), world(PMPI_Comm_size)};
  return begin(b) ? end(b, PMPI_Alltoall(send, count, type, receive, received, as, comm)) : MPI_SUCCESS;
}

int MPI_Gather(const void* send, int count, MPI_Datatype type, void* receive, int received, MPI_Datatype as, int root,
               MPI_Comm comm) {
  Buffers b = {(void*)send, receive, bytes(received, as), world(PMPI_Comm_rank) == root ? world(PMPI_Comm_size) : 0};
  return begin(b) ? end(b, PMPI_Gather(send, count, type, receive, received, as, root, comm)) : MPI_SUCCESS;
}

int MPI_Bcast(void* buffer, int count, MPI_Datatype type, int root, MPI_Comm comm) {
  Buffers b = {buffer, buffer, bytes(count, type), 1};
  return begin(b) ? end(b, PMPI_Bcast(buffer, count, type, root, comm)) : MPI_SUCCESS;
}

int MPI_Barrier(MPI_Comm comm) { return everywhere("early") ? MPI_SUCCESS : PMPI_Barrier(comm); }
