// The op library for the CUDA provider. It compiles, but has not yet run on a GPU: see docs/gpu.md.
#include <cuda_runtime.h>

#include "ops.h"
#include "readouts_cuda.h"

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

cudaStream_t stream_of(const Call& call) {
  void* stream;
  check(api->KernelContext_GetGPUComputeStream(call.context, &stream));
  return static_cast<cudaStream_t>(stream);
}

void check_launch() {
  const cudaError_t error = cudaGetLastError();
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
    if (blocks == 0) return;
    each_element<<<blocks, threads_per_block, 0, stream_of(call)>>>(job, grid);
    check_launch();
  }

  template <class Job>
  void each_part(const Call& call, int64_t parts, const Job& job) const {
    check_fits(job);
    if (parts == 0) return;
    read_out<<<parts, threads_per_image, 0, stream_of(call)>>>(job);
    check_launch();
  }
};

}  // namespace
}  // namespace ap2

AP2_EXPORT const char* ap2_kernels() { return "cuda"; }

AP2_EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  return ap2::register_all<ap2::Cuda>(options, base);
}
