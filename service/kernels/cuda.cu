// The op library for the CUDA provider. It has run on stand-ins, but not yet on a GPU: see docs/deployment.md.
#include <cuda_runtime.h>

#include "ops.h"
#include "planes_cuda.h"
#include "readouts_cuda.h"

namespace ap2 {
namespace {

constexpr int threads_per_block = 256;

template <class Job>
struct Elements {
  Job job;
  Grid grid;
};

template <class Job>
__global__ void each_element(Elements<Job> elements) {
  const auto& [job, grid] = elements;
  const int64_t i = int64_t(blockIdx.x) * threads_per_block + threadIdx.x;
  if (i >= grid.rows * grid.columns) return;
  const int64_t r = grid.rows == 1 ? 0 : i / grid.columns;
  job.row(r)(i - r * grid.columns);
}

// On onnxruntime's stream. Without <<< >>> this file is plain C++, which tests/cuda_stand_in runs on the CPU.
template <class Job>
void launch(const Call& call, void (*kernel)(Job), int64_t blocks, unsigned threads, Job job) {
  if (blocks == 0) return;
  void *stream, *arguments[] = {&job};
  check(api->KernelContext_GetGPUComputeStream(call.context, &stream));
  const cudaError_t error =
      cudaLaunchKernel(kernel, unsigned(blocks), threads, arguments, 0, static_cast<cudaStream_t>(stream));
  require(error == cudaSuccess, cudaGetErrorString(error));
}

// Keys and temperatures are read on the device, never passed by value, so a replayed CUDA graph sees new
// ones.
struct Cuda {
  static constexpr const char* provider = "CUDAExecutionProvider";
  static constexpr bool on_host = false;

  template <class Job>
  void operator()(const Call& call, Grid grid, const Job& job) const {
    const int64_t blocks = (grid.rows * grid.columns + threads_per_block - 1) / threads_per_block;
    launch<Elements<Job>>(call, each_element<Job>, blocks, threads_per_block, {job, grid});
  }

  template <class Job>
  void each_part(const Call& call, int64_t parts, const Job& job) const {
    check_fits(job);
    launch<Job>(call, read_out, parts, threads_per_image, job);
  }

  template <class Job>
  void each_plane(const Call& call, int64_t planes, const Job& job) const {
    launch<Job>(call, work_on_plane, planes, threads_per_plane, job);
  }
};

}  // namespace
}  // namespace ap2

AP2_EXPORT const char* ap2_kernels() { return "cuda"; }

AP2_EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  return ap2::register_all<ap2::Cuda, ap2::PlaneReluOp, ap2::PlaneFirstDropoutOp>(options, base);
}
