// The op library for the CPU provider: every loop in each instruction set, on onnxruntime's thread pool.
#include <cstdlib>
#include <memory>

#include "filtered.h"
#include "loops.h"
#include "ops.h"
#include "readouts_cpu.h"
#include "winograd.h"

namespace ap2 {
namespace {

enum InstructionSet { portable, avx2, avx512 };
constexpr const char* instruction_set_names[] = {"portable", "avx2", "avx512"};

InstructionSet widest_supported() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") ? avx512 : avx2;
  }
#endif
  return portable;
}

// AP2_KERNELS may name a narrower set.
InstructionSet chosen() {
  const char* wanted = std::getenv("AP2_KERNELS");
  const InstructionSet widest = widest_supported();
  for (int set = portable; wanted && set < widest; ++set) {
    if (std::strcmp(wanted, instruction_set_names[set]) == 0) return InstructionSet(set);
  }
  return widest;
}

constexpr int64_t divided_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Small enough to share one image between threads, about equal, and a multiple of every block size.
int64_t stretch_length(int64_t size) {
  constexpr int64_t longest = 1024, unit = 64;
  if (size <= longest) return longest;
  const int64_t count = 2 * divided_up(size, 2 * longest);
  return unit * divided_up(size, count * unit);
}

template <class Job>
struct Stretches {
  Job job;
  int64_t columns, size, length;

  AP2_INLINE void run(int64_t index) const {
    const int64_t begin = index * length;
    walk(job, columns, begin, std::min(begin + length, size));
  }
};

// A part, such as an image, is worked through whole.
template <class Job>
struct Parts {
  Job job;

  AP2_INLINE void run(int64_t part) const {
    constexpr size_t cache_line = 64;  // a vector that straddles two takes longer to load
    const size_t bytes = scratch_size(job) * sizeof(float);
    size_t room = bytes + cache_line;
    const std::unique_ptr<char[]> memory(new char[room]);
    void* scratch = memory.get();
    work_through(job, part, static_cast<float*>(std::align(cache_line, bytes, scratch, room)));
  }
};

// One task, compiled for each instruction set.
template <class Tasks>
struct Runners {
  AP2_INLINE static void run(void* tasks, size_t index) { static_cast<const Tasks*>(tasks)->run(index); }

  static void run_portable(void* tasks, size_t index) { run(tasks, index); }
#ifdef __x86_64__
  __attribute__((target("avx2,fma"))) static void run_avx2(void* tasks, size_t index) { run(tasks, index); }
  __attribute__((target("avx512f,avx512dq,fma"))) static void run_avx512(void* tasks, size_t index) {
    run(tasks, index);
  }
  static constexpr void (*by_set[])(void*, size_t) = {run_portable, run_avx2, run_avx512};
#else
  static constexpr void (*by_set[])(void*, size_t) = {run_portable};
#endif
};

struct Cpu {
  static constexpr const char* provider = "CPUExecutionProvider";
  static constexpr bool on_host = true;
  InstructionSet set = chosen();

  template <class Job>
  void operator()(const Call& call, Grid grid, const Job& job) const {
    const int64_t size = grid.rows * grid.columns, length = stretch_length(size);
    share_out(call, divided_up(size, length), Stretches<Job>{job, grid.columns, size, length});
  }

  template <class Job>
  void each_part(const Call& call, int64_t parts, const Job& job) const {
    share_out(call, parts, Parts<Job>{job});
  }

  template <class Tasks>
  void share_out(const Call& call, size_t count, Tasks tasks) const {
    if (count > 0)
      check(api->KernelContext_ParallelFor(call.context, Runners<Tasks>::by_set[set], count, 0, &tasks));
  }
};

}  // namespace
}  // namespace ap2

AP2_EXPORT const char* ap2_kernels() { return ap2::instruction_set_names[ap2::chosen()]; }

AP2_EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  using namespace ap2;
  return register_all<Cpu, FilteredReluOp, FilteredFirstDropoutOp, VarianceConvOp>(options, base);
}
