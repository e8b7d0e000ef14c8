// Wraps an MPI library, and misbehaves as FAULTY_MPI says when it starts. It damages a message once it has arrived.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CHUNK = 4096, MOST_RECEIVES = 1 << 16, ONE_MESSAGE = 7 };

const char ferrybench_stand_in = 1;

static const char* fault = "";
static int rank, arrivals, waiting;
static struct { unsigned char* bytes; int len; MPI_Request request; } receives[MOST_RECEIVES];
static struct { int send, recv, isend, irecv, waitall, ints, barrier; } calls;

static int is(const char* name) { return strcmp(fault, name) == 0; }

static int bytes_of(int count, MPI_Datatype type) {
  int size;
  PMPI_Type_size(type, &size);
  calls.ints += type == MPI_INT;
  return count * size;
}

static void arrive(unsigned char* bytes, int len) {
  unsigned char spare[CHUNK];
  if (len < 2 * CHUNK) return;
  arrivals++;
  if (is("swap")) memcpy(spare, bytes, CHUNK), memcpy(bytes, bytes + CHUNK, CHUNK), memcpy(bytes + CHUNK, spare, CHUNK);
  if (is("flip") && rank == 1 && arrivals == ONE_MESSAGE) bytes[len / 2] ^= 1;
  if (is("overrun")) bytes[len] ^= 0xFF;
  if (rank != (getenv("FAULTY_RANK") ? atoi(getenv("FAULTY_RANK")) : 1)) return;
  if (is("crash")) raise(SIGSEGV);
  if (is("exit")) exit(0);
  if (is("quit")) _exit(1);
  if (is("abort")) PMPI_Abort(MPI_COMM_WORLD, 1);
  while (is("hang")) pause();
}

// What rank 1 sends back, be it an acknowledgement.
static void arrive_anywhere(unsigned char* bytes, int len) {
  if (is("reply") && rank == 0 && len > 0) bytes[len - 1] ^= 0x80;
  arrive(bytes, len);
}

int MPI_Init(int* count, char*** words) {
  if (getenv("FAULTY_MPI")) fault = strdup(getenv("FAULTY_MPI"));
  if (getenv("HIDDEN_PMI_FD")) setenv("PMI_FD", getenv("HIDDEN_PMI_FD"), 1);
  if (is("needs-gtl") && !dlsym(RTLD_DEFAULT, "cray_gtl")) abort();
  int status = PMPI_Init(count, words);
  if (getenv("HIDDEN_PMI_FD")) unsetenv("PMI_FD");
  PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (is("abort-in-init") && rank == 1) PMPI_Abort(MPI_COMM_WORLD, 1);
  // As Intel MPI does.
  while (is("abort-again") && rank == 1) {
    if (!getenv("PMI_FD")) PMPI_Abort(MPI_COMM_WORLD, 1);
    dprintf(atoi(getenv("PMI_FD")), "cmd=abort exitcode=1\n");
    usleep(50);
  }
  return status;
}

int MPI_Get_library_version(char* text, int* len) {
  if (!getenv("FAULTY_BANNER")) return PMPI_Get_library_version(text, len);
  *len = sprintf(text, "%s", getenv("FAULTY_BANNER"));
  return MPI_SUCCESS;
}

int MPI_Finalize(void) {
  if (is("count"))
    fprintf(stderr, "rank %d: Send %d, Recv %d, Isend %d, Irecv %d, Waitall %d, of ints %d; Barrier %d\n", rank,
            calls.send, calls.recv, calls.isend, calls.irecv, calls.waitall, calls.ints, calls.barrier);
  return PMPI_Finalize();
}

int MPIX_Query_cuda_support(void) { return is("boast"); }

int MPI_Send(const void* bytes, int count, MPI_Datatype type, int to, int tag, MPI_Comm all) {
  calls.send++;
  return PMPI_Send(bytes, count, type, is("error") && bytes_of(count, type) >= 2 * CHUNK ? 99 : to, tag, all);
}

int MPI_Barrier(MPI_Comm all) {
  calls.barrier++;
  return PMPI_Barrier(all);
}

int MPI_Isend(const void* bytes, int count, MPI_Datatype type, int to, int tag, MPI_Comm all, MPI_Request* request) {
  calls.isend++;
  return PMPI_Isend(bytes, count, type, to, tag, all, request);
}

int MPI_Recv(void* bytes, int count, MPI_Datatype type, int from, int tag, MPI_Comm all, MPI_Status* status) {
  calls.recv++;
  int result = PMPI_Recv(bytes, count, type, from, tag, all, status);
  arrive_anywhere(bytes, bytes_of(count, type));
  return result;
}

int MPI_Irecv(void* bytes, int count, MPI_Datatype type, int from, int tag, MPI_Comm all, MPI_Request* request) {
  calls.irecv++;
  int result = PMPI_Irecv(bytes, count, type, from, tag, all, request);
  receives[waiting].bytes = bytes, receives[waiting].len = bytes_of(count, type), receives[waiting++].request = *request;
  return result;
}

// Receives are waited for in order, and never together with sends.
int MPI_Waitall(int count, MPI_Request requests[], MPI_Status* statuses) {
  calls.waitall++;
  int are_receives = waiting >= count && count > 0 && requests[0] == receives[0].request;
  int result = PMPI_Waitall(count, requests, statuses);
  if (!are_receives) return result;
  for (int i = 0; i < count; i++) arrive_anywhere(receives[i].bytes, receives[i].len);
  memmove(receives, receives + count, (waiting -= count) * sizeof receives[0]);
  return result;
}
