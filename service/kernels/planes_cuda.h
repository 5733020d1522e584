// Ops that only a graph rewritten for CUDA has; ap2serve/backend/fusing.py puts them in. A block of
// threads takes a plane, that is, one channel of one image, and filters its variances from shared memory.
#pragma once

#include "ops.h"
#include "readouts_cuda.h"

namespace ap2 {

constexpr int threads_per_plane = 128, largest_plane = 4096;

// A depthwise convolution.
struct PlaneFilter {
  const float* taps;
  float* filtered;
  int channels, height, width, size, stride, pad, rows, columns;  // the last two are the output's

  __device__ void apply(const float* variances) const {
    const float* own_taps = taps + blockIdx.x % channels * size * size;
    for (int place = threadIdx.x; place < rows * columns; place += threads_per_plane) {
      const int top = place / columns * stride - pad, left = place % columns * stride - pad;
      float sum = 0;
      for (int y = top; y < top + size; ++y) {
        for (int x = left; x < left + size; ++x) {
          if (y >= 0 && y < height && x >= 0 && x < width)
            sum += own_taps[(y - top) * size + x - left] * variances[y * width + x];
        }
      }
      filtered[int64_t(blockIdx.x) * rows * columns + place] = sum;
    }
  }
};

struct PlaneWindow {
  int64_t stride, pad;

  explicit PlaneWindow(Attributes given) : stride(given.whole("stride")), pad(given.whole("pad")) {
    require(stride > 0 && stride <= largest_plane && (pad == 0 || pad == 1),
            "the stride must be positive, and the padding 0 or 1");
  }

  PlaneFilter filter(const Call& call, size_t taps_input, size_t output) const {
    const Shape &shape = call.shape, taps = call.shape_of(taps_input);
    require(shape.size() == 4 && taps.size() == 4, "the inputs and the taps must have four axes");
    const int64_t channels = shape[1], height = shape[2], width = shape[3], size = taps[3];
    require(height * width > 0 && height * width <= largest_plane, "a plane must have 1 to 4096 pixels");
    require(std::min(height, width) + 2 * pad >= size, "the inputs are smaller than the window");
    const int64_t rows = (height + 2 * pad - size) / stride + 1,
                  columns = (width + 2 * pad - size) / stride + 1;
    return {call.input(taps_input, {channels, 1, size, size}),
            call.output(output, {shape[0], channels, rows, columns}),
            int(channels),
            int(height),
            int(width),
            int(size),
            int(stride),
            int(pad),
            int(rows),
            int(columns)};
  }
};

struct PlaneReluJob {
  MomentsIn in;
  const float* bias;
  float *means, *pooled;
  float alpha;
  Dropout dropout;
  PlaneFilter filter;
};

__global__ void __launch_bounds__(threads_per_plane) work_on_plane(PlaneReluJob job) {
  __shared__ float variances[largest_plane], sum_of_warp[threads_per_plane / lanes];
  const int pixels = job.filter.height * job.filter.width;
  const int64_t first = int64_t(blockIdx.x) * pixels;
  const float bias = job.bias[blockIdx.x % job.filter.channels];

  float sum = 0;
  for (int i = threadIdx.x; i < pixels; i += threads_per_plane) {
    const Moments x{job.in.mean[first + i] + bias, job.in.variance[first + i]};
    const Moments y = leaky_relu(x, job.alpha, rectify(standardise(gap_of(x))));
    job.means[first + i] = y.mean;
    variances[i] = job.dropout.variance(y);
    sum += y.mean;
  }
  sum = over_warp(sum);
  if (threadIdx.x % lanes == 0) sum_of_warp[threadIdx.x / lanes] = sum;
  __syncthreads();

  job.filter.apply(variances);
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < threads_per_plane / lanes; ++warp) sum += sum_of_warp[warp];
    job.pooled[blockIdx.x] = sum / pixels;
  }
}

struct PlaneReluOp {
  static constexpr const char* name = "PlaneRelu";
  static constexpr ort::ElementType inputs[] = {float32, float32, float32, float32};
  static constexpr size_t outputs = 3, in_place = 0;
  ReluOp relu;
  PlaneWindow window;
  explicit PlaneReluOp(Attributes given) : relu(given), window(given) {}

  template <class Backend>
  void compute(const Call& call, const Backend& run) const {
    const Shape& shape = call.shape;
    const PlaneFilter filter = window.filter(call, 2, 1);
    run.each_plane(
        call, shape[0] * shape[1],
        PlaneReluJob{moments_in(call, 0, shape), call.input(3, {shape[1]}), call.output(0, shape),
                     call.output(2, {shape[0], shape[1], 1, 1}), relu.alpha, relu.dropout, filter});
  }
};

struct PlaneFirstDropoutJob {
  const float* means;
  Dropout dropout;
  PlaneFilter filter;
};

__global__ void __launch_bounds__(threads_per_plane) work_on_plane(PlaneFirstDropoutJob job) {
  __shared__ float variances[largest_plane];
  const int pixels = job.filter.height * job.filter.width;
  for (int i = threadIdx.x; i < pixels; i += threads_per_plane)
    variances[i] = job.dropout.added(job.means[int64_t(blockIdx.x) * pixels + i]);
  __syncthreads();
  job.filter.apply(variances);
}

struct PlaneFirstDropoutOp {
  static constexpr const char* name = "PlaneFirstDropout";
  static constexpr ort::ElementType inputs[] = {float32, float32};
  static constexpr size_t outputs = 1, in_place = 0;
  Dropout dropout;
  PlaneWindow window;
  explicit PlaneFirstDropoutOp(Attributes given) : dropout(given.rate("rate")), window(given) {}

  template <class Backend>
  void compute(const Call& call, const Backend& run) const {
    const Shape& shape = call.shape;
    const PlaneFilter filter = window.filter(call, 1, 0);
    run.each_plane(call, shape[0] * shape[1], PlaneFirstDropoutJob{call.input(0, shape), dropout, filter});
  }
};

}  // namespace ap2
