// The CUDA runtime of a pretend H100. Its memory is host memory, and the provider's kernels do nothing.
// build.py adds every function that is not here, as one that succeeds.
#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "stand_in.h"

namespace stand_in {
namespace {

enum Error { success = 0, out_of_memory = 2, no_device = 100, invalid_device = 101 };
using Graph = std::vector<std::function<void()>>;

struct Size {
  unsigned x, y, z;
};

// The fields of CUDA 13's cudaDeviceProp that the provider reads.
struct Properties {
  char name[288] = "stand-in";
  size_t memory = settings.memory, shared_memory = 48 << 10;
  int registers = 65536, warp = 32;
  size_t pitch = INT32_MAX;
  int threads = 1024, largest_block[3] = {1024, 1024, 64}, largest_grid[3] = {INT32_MAX, 65535, 65535};
  size_t constant_memory = 65536;
  int major = 9, minor = 0, unused_368[4] = {}, processors = 132, unused_388[54] = {};
  int threads_per_processor = 2048, unused_608[16] = {};
  size_t opt_in_shared_memory = 227 << 10, unused_680[41] = {};
};
static_assert(sizeof(Properties) == 1008 && offsetof(Properties, threads_per_processor) == 604);

struct State {
  std::recursive_mutex mutex;
  std::string log;
  std::map<const void*, std::string> kernel_names;
  std::map<void*, size_t> allocations;
  std::map<void*, Graph*> captures;  // by stream
  size_t in_use = 0;
};

State& state = *new State;  // never destroyed, since the provider still calls while the process ends
thread_local int device = 0;
thread_local struct {
  Size grid, block;
  size_t shared;
  void* stream;
} configuration;

auto locked() { return std::lock_guard(state.mutex); }

int copy(void* to, const void* from, size_t bytes, int direction, void* stream) {
  constexpr const char* directions[] = {"on-host", "to-device", "to-host", "on-device", "inferred"};
  note("copy", directions[direction], bytes, stream);
  submit(stream, [=] { memmove(to, from, bytes); });
  return success;
}

int fill(void* to, int value, size_t bytes, void* stream) {
  note("fill", "memset", bytes, stream);
  submit(stream, [=] { memset(to, value, bytes); });
  return success;
}

template <class Value>
int give(Value* place, Value value) {
  *place = value;
  return success;
}

int noted(const char* kind, const std::string& name, void* stream = nullptr) {
  note(kind, name, 0, stream);
  return success;
}

}  // namespace

void note(const char* kind, const std::string& name, uint64_t amount, const void* stream) {
  const auto lock = locked();
  state.log += kind + (" " + name);
  for (uint64_t field : {amount, uint64_t(stream), uint64_t(device), uint64_t(gettid())})
    state.log += " " + std::to_string(field);
  state.log += "\n";
}

void submit(void* stream, std::function<void()> work) {
  const auto lock = locked();  // also keeps two threads from running our kernels at once
  const auto capture = state.captures.find(stream);
  capture == state.captures.end() ? work() : capture->second->push_back(work);
}

extern "C" {

Settings settings{1, int64_t(80) << 30, 0, 0, 0};

// For stand_in.py and for the functions that build.py adds.
const char* take_log() {
  thread_local std::string taken;
  const auto lock = locked();
  taken = std::move(state.log);
  state.log.clear();
  return taken.c_str();
}
size_t memory_in_use() { return state.in_use; }
void note_launch(const char* name) { note("launch", name); }

// Devices.
int cudaGetDeviceCount(int* count) { return (*count = settings.devices) ? success : no_device; }
int cudaGetDevice(int* number) { return give(number, device); }
int cudaSetDevice(int number) {
  if (number < 0 || number >= settings.devices) return settings.devices ? invalid_device : no_device;
  return give(&device, number);
}
int cudaGetDeviceProperties(Properties* properties, int) { return give(properties, Properties{}); }
int cudaDeviceGetAttribute(int* value, int attribute, int) {
  constexpr int processors = 16, major = 75, minor = 76;
  return give(value, attribute == processors ? 132 : attribute == major ? 9 : attribute == minor ? 0 : 1024);
}
int cudaRuntimeGetVersion(int* version) { return give(version, 13000); }
int cudaDriverGetVersion(int* version) { return give(version, 13000); }
const char* cudaGetErrorString(int error) {
  if (error == out_of_memory) return "out of memory";
  if (error == 209) return "no kernel image is available for execution on the device";
  if (error == 700) return "an illegal memory access was encountered";
  return error == no_device ? "no CUDA-capable device is detected" : "invalid device ordinal";
}
const char* cudaGetErrorName(int error) { return cudaGetErrorString(error); }

// Memory. Pages that are never touched cost nothing.
int cudaMemGetInfo(size_t* free, size_t* total) {
  *total = settings.memory;
  return give(free, *total > state.in_use ? *total - state.in_use : 0);
}
int cudaMalloc(void** address, size_t bytes) {
  const auto lock = locked();
  const bool fits = state.in_use + bytes <= size_t(settings.memory);
  note("allocate", fits ? "device" : "refused", bytes);
  if (!fits) return out_of_memory;
  *address =
      mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  state.in_use += state.allocations[*address] = bytes;
  return success;
}
int cudaFree(void* address) {
  const auto lock = locked();
  if (const auto allocation = state.allocations.extract(address)) {
    note("free", "device", allocation.mapped());
    munmap(address, allocation.mapped() + 1);
    state.in_use -= allocation.mapped();
  }
  return success;
}
int cudaMallocHost(void** address, size_t bytes) {
  note("allocate", "pinned", bytes);
  return posix_memalign(address, 256, bytes);
}
int cudaFreeHost(void* address) {
  free(address);
  return noted("free", "pinned");
}
int cudaMemcpy(void* to, const void* from, size_t bytes, int way) {
  return copy(to, from, bytes, way, nullptr);
}
int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int way, void* stream) {
  return copy(to, from, bytes, way, stream);
}
int cudaMemset(void* to, int value, size_t bytes) { return fill(to, value, bytes, nullptr); }
int cudaMemsetAsync(void* to, int value, size_t bytes, void* stream) {
  return fill(to, value, bytes, stream);
}

// Streams and graphs.
int cudaStreamCreate(void** stream) { return give(stream, malloc(1)); }
int cudaStreamCreateWithFlags(void** stream, unsigned) { return cudaStreamCreate(stream); }
int cudaEventCreateWithFlags(void** event, unsigned) { return give<void*>(event, &state); }
int cudaStreamSynchronize(void* stream) { return noted("synchronise", "stream", stream) + settings.error; }
int cudaDeviceSynchronize() { return noted("synchronise", "device") + settings.error; }
int cudaStreamIsCapturing(void* stream, int* status) {
  const auto lock = locked();
  return give(status, int(state.captures.count(stream)));
}
int cudaStreamBeginCapture(void* stream, int) {
  const auto lock = locked();
  state.captures[stream] = new Graph;
  return noted("capture", "begin", stream);
}
int cudaStreamEndCapture(void* stream, Graph** graph) {
  usleep(1000 * settings.capture_ms);
  const auto lock = locked();
  *graph = state.captures.extract(stream).mapped();
  return noted("capture", "end", stream);
}
int cudaGraphInstantiate(Graph** runnable, Graph* graph, unsigned long long) { return give(runnable, graph); }
int cudaGraphLaunch(Graph* graph, void* stream) {
  for (const auto& work : *graph) submit(stream, work);
  return noted("replay", "graph", stream);
}

// What nvcc turns the provider's kernels and their launches into.
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
  state.kernel_names[kernel] = name;
}
int __cudaPushCallConfiguration(Size grid, Size block, size_t shared, void* stream) {
  return give(&configuration, {grid, block, shared, stream});
}
int __cudaPopCallConfiguration(Size* grid, Size* block, size_t* shared, void** stream) {
  *grid = configuration.grid, *block = configuration.block, *shared = configuration.shared;
  return give(stream, configuration.stream);
}
int __cudaGetKernel(const void** kernel, const void* function) { return give(kernel, function); }
int cudaLaunchKernel(const void* kernel, Size, Size, void**, size_t, void* stream) {
  return noted("launch", state.kernel_names.at(kernel), stream);
}
int __cudaLaunchKernel(const void* kernel, Size grid, Size block, void**, size_t, void* stream) {
  return cudaLaunchKernel(kernel, grid, block, nullptr, 0, stream);
}

}  // extern "C"
}  // namespace stand_in
