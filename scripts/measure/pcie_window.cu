// Shows where the time of one window of bw across PCIe goes. It starts from the way in which nvbandwidth times 64 copies,
// changes one thing at a time until it reaches the way of ferrybench, and then tries other ways to issue the copies.
// It prints the median time of a window as CSV. The methods take turns, so that they share the machine's noise.
// Build: nvcc -O2 -arch=native pcie_window.cu -o pcie_window -lcuda   (CUDA 13)
// Run:   taskset -c 2 ./pcie_window
#include <cuda.h>
#include <cuda_runtime.h>
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>
#include <sys/mman.h>

#define CHECK(call) do { if (int error = (int)(call)) { fprintf(stderr, "error %d at line %d\n", error, __LINE__); exit(1); } } while (0)
constexpr size_t MiB = 1 << 20, WINDOW = 64, LARGEST = 4 * MiB, ROUNDS = 31;

static cudaStream_t streams[2];
static cudaEvent_t events[2];
static volatile unsigned* flags;  // One for each stream's completion, and one that releases a blocked stream.
static unsigned sequence;

// The copies of a window. All have the same source and the same destination, as with `-b single`.
struct Window {
  char *to, *from;
  size_t size;
  void issue(size_t count, int stream_count = 1) const {
    for (size_t i = 0; i < count; i++)
      CHECK(cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, size, streams[i % stream_count]));
  }
};

// Times a window with CUDA events. If `is_queued`, the stream is blocked until a warm-up and all copies are in it.
static double gpu_time_us(const Window& window, bool is_queued) {
  if (is_queued) {
    CHECK(cuStreamWaitValue32(streams[0], (CUdeviceptr)(flags + 64), ++sequence, CU_STREAM_WAIT_VALUE_EQ));
    window.issue(4);
  }
  CHECK(cudaEventRecord(events[0], streams[0]));
  window.issue(WINDOW);
  CHECK(cudaEventRecord(events[1], streams[0]));
  flags[64] = sequence;
  CHECK(cudaStreamSynchronize(streams[0]));
  float milliseconds;
  CHECK(cudaEventElapsedTime(&milliseconds, events[0], events[1]));
  return 1e3 * milliseconds;
}

// Times from the first call until the host has seen that the streams are done.
static double host_time_us(const std::function<void()>& issue, int stream_count = 1) {
  auto start = std::chrono::steady_clock::now();
  issue();
  sequence++;
  for (int i = 0; i < stream_count; i++) CHECK(cuStreamWriteValue32(streams[i], (CUdeviceptr)(flags + 32 * i), sequence, 0));
  for (int i = 0; i < stream_count; i++)
    while (flags[32 * i] != sequence) {}
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

static cudaGraphExec_t capture(const Window& window) {
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  CHECK(cudaStreamBeginCapture(streams[0], cudaStreamCaptureModeGlobal));
  window.issue(WINDOW);
  CHECK(cudaStreamEndCapture(streams[0], &graph));
  CHECK(cudaGraphInstantiate(&executable, graph));
  return executable;
}

// Issues one batch. Each copy has its own destination, because the copies of a batch must be independent.
static void issue_batch(const Window& window) {
  std::vector<CUdeviceptr> to, from(WINDOW, (CUdeviceptr)window.from);
  std::vector<size_t> sizes(WINDOW, window.size);
  for (size_t i = 0; i < WINDOW; i++) to.push_back((CUdeviceptr)(window.to + i * window.size));
  CUmemcpyAttributes attributes = {CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
  size_t first = 0;
  CHECK(cuMemcpyBatchAsync(to.data(), from.data(), sizes.data(), WINDOW, &attributes, &first, 1, streams[0]));
}

int main() {
  char *device, *allocated;
  CHECK(cudaMalloc(&device, WINDOW * LARGEST));
  CHECK(cudaHostAlloc(&allocated, WINDOW * LARGEST, 0));
  CHECK(cudaHostAlloc((void**)&flags, 4096, 0));
  char* shared = (char*)mmap(nullptr, WINDOW * LARGEST, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  CHECK(cudaHostRegister(shared, WINDOW * LARGEST, 0));
  for (auto& stream : streams) CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  for (auto& event : events) CHECK(cudaEventCreate(&event));

  puts("buffers,size,method,window_us,GB/s");
  for (bool to_device : {true, false}) {
    for (size_t size : {2 * MiB, LARGEST}) {
      auto with = [&](char* host) { return to_device ? Window{device, host, size} : Window{host, device, size}; };
      Window theirs = with(allocated), ours = with(shared), whole = {ours.to, ours.from, WINDOW * size};
      cudaGraphExec_t graph = capture(ours);
      auto plain = [&] { return host_time_us([&] { ours.issue(WINDOW); }); };
      struct { const char* name; std::function<double()> run; std::vector<double> times; } methods[] = {
        {"queued in advance and timed on the GPU", [&] { return gpu_time_us(theirs, true); }},
        {"issued while they run", [&] { return gpu_time_us(theirs, false); }},
        {"timed on the host", [&] { return host_time_us([&] { theirs.issue(WINDOW); }); }},
        {"in registered shared memory", plain},
        {"on two streams", [&] { return host_time_us([&] { ours.issue(WINDOW, 2); }, 2); }},
        {"as a graph", [&] { return host_time_us([&] { CHECK(cudaGraphLaunch(graph, streams[0])); }); }},
        {"as one batch with 64 destinations", [&] { return host_time_us([&] { issue_batch(ours); }); }},
        {"as one copy of 64 times the size", [&] { return host_time_us([&] { whole.issue(1); }); }},
        {"after the CPU has written the buffer", [&] { memset(shared, sequence, size); return plain(); }},
      };
      for (size_t round = 0; round < ROUNDS; round++)
        for (auto& method : methods) {
          method.run();
          method.times.push_back(method.run());
        }
      for (auto& method : methods) {
        std::sort(method.times.begin(), method.times.end());
        double median = method.times[ROUNDS / 2];
        printf("%s,%zu,%s,%.1f,%.2f\n", to_device ? "H D" : "D H", size, method.name, median, WINDOW * size / median / 1e3);
      }
    }
  }
}
