// The op library for the CPU provider: every loop in each instruction set, on onnxruntime's thread pool.
#include <cstdlib>

#include "loops.h"
#include "ops.h"
#include "softmax.h"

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

// Small enough to share one image between threads, and a multiple of every block size.
constexpr int64_t task_size = 1024;

template <class Job>
struct Tasks {
  Job job;
  int64_t columns, size;

  AP2_INLINE static void run(void* self, size_t index) {
    const Tasks& tasks = *static_cast<const Tasks*>(self);
    const int64_t begin = index * task_size;
    walk(tasks.job, tasks.columns, begin, std::min(begin + task_size, tasks.size));
  }

  static void run_portable(void* self, size_t index) { run(self, index); }
#ifdef __x86_64__
  __attribute__((target("avx2,fma"))) static void run_avx2(void* self, size_t index) { run(self, index); }
  __attribute__((target("avx512f,avx512dq,fma"))) static void run_avx512(void* self, size_t index) {
    run(self, index);
  }
  static constexpr void (*runners[])(void*, size_t) = {run_portable, run_avx2, run_avx512};
#else
  static constexpr void (*runners[])(void*, size_t) = {run_portable};
#endif
};

struct Cpu {
  static constexpr const char* provider = "CPUExecutionProvider";
  InstructionSet set = chosen();

  template <class Job>
  void operator()(const Call& call, Grid grid, const Job& job) const {
    Tasks<Job> tasks{job, grid.columns, grid.rows * grid.columns};
    const size_t count = (tasks.size + task_size - 1) / task_size;
    if (count > 0)
      check(api->KernelContext_ParallelFor(call.context, Tasks<Job>::runners[set], count, 0, &tasks));
  }
};

}  // namespace
}  // namespace ap2

AP2_EXPORT const char* ap2_kernels() { return ap2::instruction_set_names[ap2::chosen()]; }

AP2_EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  return ap2::register_all<ap2::Cpu, ap2::SoftmaxOp>(options, base);
}
