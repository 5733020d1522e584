// The op library for the CUDA provider. It compiles, but has not yet run on a GPU: see docs/gpu.md.
#include <cuda_runtime.h>

#include "ops.h"

namespace ap2 {
namespace {

constexpr int threads_per_block = 256;

template <class Job>
__global__ void each_element(Job job, Grid grid) {
  const int64_t i = int64_t(blockIdx.x) * threads_per_block + threadIdx.x;
  if (i >= grid.rows * grid.columns) return;
  const int64_t r = grid.rows == 1 ? 0 : i / grid.columns;
  job.row(r)(i - r * grid.columns);
}

struct Cuda {
  static constexpr const char* provider = "CUDAExecutionProvider";

  // Keys are read on the device, never passed by value, so a replayed CUDA graph draws fresh masks.
  template <class Job>
  void operator()(const Call& call, Grid grid, const Job& job) const {
    const int64_t blocks = (grid.rows * grid.columns + threads_per_block - 1) / threads_per_block;
    if (blocks == 0) return;
    void* stream;
    check(api->KernelContext_GetGPUComputeStream(call.context, &stream));
    each_element<<<blocks, threads_per_block, 0, static_cast<cudaStream_t>(stream)>>>(job, grid);
    const cudaError_t error = cudaGetLastError();
    require(error == cudaSuccess, cudaGetErrorString(error));
  }
};

}  // namespace
}  // namespace ap2

AP2_EXPORT const char* ap2_kernels() { return "cuda"; }

AP2_EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  return ap2::register_all<ap2::Cuda>(options, base);
}
