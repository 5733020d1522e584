// Ops that only a graph lowered for the CPU has (ap2serve/backend/fusing.py): Relu or FirstDropout, and then
// a 3x3 depthwise convolution of the variance, which is filtered while it is still in cache.
#pragma once

#include "loops.h"
#include "ops.h"

namespace ap2 {

// A source turns a stretch of the input, from element `first` on, into variances.
struct ReluSource {
  static constexpr bool has_means = true;
  ReluJob job;

  AP2_INLINE void fill(int64_t first, int64_t length, float* variances) const {
    walk_row(ReluJob{job.in + first, {job.out.mean + first, variances}, job.alpha, job.dropout}, 0, length);
  }
};

struct FirstDropoutSource {
  static constexpr bool has_means = false;
  const float* mean;
  Dropout dropout;

  AP2_INLINE void fill(int64_t first, int64_t length, float* variances) const {
    walk_row(FirstDropoutJob{mean + first, variances, dropout}, 0, length);
  }
};

struct Window {
  int64_t block, stride, pad;

  explicit Window(Attributes given)
      : block(given.block()), stride(given.whole("stride")), pad(given.whole("pad")) {
    require(block == 8 || block == 16, "block must be 8 or 16");
    require(stride > 0 && (pad == 0 || pad == 1), "the stride must be positive, and the padding 0 or 1");
  }

  AP2_INLINE int64_t places(int64_t size) const { return (size + 2 * pad - 3) / stride + 1; }
};

// A plane is one block of channels of one image.
template <class Source>
struct FilterJob {
  Source source;
  const float* taps;  // [channels / block, 3, 3, block]
  float *filtered, *pooled;
  int64_t planes_per_image, height, width;
  Window window;
};

// The plane's variances, between two lines of zeros.
template <class Source>
int64_t scratch_size(const FilterJob<Source>& job) {
  return (job.height + 2) * job.width * job.window.block;
}

// One output, from the columns `first` to `last` of the window. `top` is the middle of its top row.
template <int first, int last, int64_t block>
AP2_INLINE void filter_at(const float* top, int64_t line, const float (&taps)[9][block], float* out) {
#pragma omp simd
  for (int64_t c = 0; c < block; ++c) {
    float sum = -0.0f;  // which the compiler may leave out
#pragma GCC unroll 9
    for (int tap = 0; tap < 9; ++tap) {
      const int y = tap / 3, x = tap % 3 - 1;
      if (x >= first && x <= last) sum += taps[tap][c] * top[y * line + x * block + c];
    }
    out[c] = sum;
  }
}

template <int64_t block>
AP2_INLINE void filter_line(const float* top, int64_t width, Window window, const float (&taps)[9][block],
                            float* out) {
  const int64_t line = width * block;
  if (width == 1) return filter_at<0, 0>(top, line, taps, out);
  int64_t x = 1;
  if (window.pad) filter_at<0, 1>(top, line, taps, out), x = window.stride, out += block;
  for (; x < width - 1; x += window.stride, out += block) filter_at<-1, 1>(top + x * block, line, taps, out);
  if (window.pad && x == width - 1) filter_at<-1, 0>(top + x * block, line, taps, out);
}

// Each channel's average. `sums` is a line of zeros.
template <int64_t block>
AP2_INLINE void pool_plane(const float* means, int64_t height, int64_t width, float* sums, float* pooled) {
  for (int64_t y = 0; y < height; ++y, means += width * block) {
#pragma omp simd
    for (int64_t i = 0; i < width * block; ++i) sums[i] += means[i];
  }
  float totals[block] = {};
  for (int64_t x = 0; x < width; ++x) {
#pragma omp simd
    for (int64_t c = 0; c < block; ++c) totals[c] += sums[x * block + c];
  }
  for (int64_t c = 0; c < block; ++c) pooled[c] = totals[c] / (height * width);
}

// The whole plane is read before any of it is filtered, so the outputs may take the inputs' place.
template <int64_t block, class Source>
AP2_INLINE void filter_plane(const FilterJob<Source> job, int64_t plane, float* scratch) {
  const int64_t line = job.width * block, size = job.height * line;
  std::fill_n(scratch, line, 0.0f);
  job.source.fill(plane * size, size, scratch + line);
  std::fill_n(scratch + line + size, line, 0.0f);

  float taps[9][block];
  const float* own_taps = job.taps + plane % job.planes_per_image * 9 * block;
  for (int tap = 0; tap < 9; ++tap) {
#pragma omp simd
    for (int64_t c = 0; c < block; ++c) taps[tap][c] = own_taps[tap * block + c];
  }
  const int64_t rows = job.window.places(job.height), filtered_line = job.window.places(job.width) * block;
  for (int64_t y = 0; y < rows; ++y) {
    const float* top = scratch + (y * job.window.stride + 1 - job.window.pad) * line;
    filter_line(top, job.width, job.window, taps, job.filtered + (plane * rows + y) * filtered_line);
  }
  if constexpr (Source::has_means) {
    const float* means = job.source.job.out.mean + plane * size;
    pool_plane<block>(means, job.height, job.width, scratch, job.pooled + plane * block);
  }
}

template <class Source>
AP2_INLINE void work_through(const FilterJob<Source>& job, int64_t plane, float* scratch) {
  job.window.block == 8 ? filter_plane<8>(job, plane, scratch) : filter_plane<16>(job, plane, scratch);
}

inline Shape filtered_shape(const Shape& shape, Window window) {
  require(shape.size() == 4 && shape[1] % window.block == 0, "the inputs must be NCHW, in whole blocks");
  require(std::min(shape[2], shape[3]) + 2 * window.pad >= 3, "the inputs are smaller than the window");
  return {shape[0], shape[1], window.places(shape[2]), window.places(shape[3])};
}

// Also gives each channel's average mean, which novelty reads.
struct FilteredReluOp {
  static constexpr const char* name = "FilteredRelu";
  static constexpr ort::ElementType inputs[] = {float32, float32, float32};
  static constexpr size_t outputs = 3, in_place = 2;
  ReluOp relu;
  Window window;
  explicit FilteredReluOp(Attributes given) : relu(given), window(given) {}

  template <class Backend>
  void compute(const Call& call, const Backend& run) const {
    const Shape &shape = call.shape, filtered = filtered_shape(shape, window);
    const ReluJob job{moments_in(call, 0, shape), {call.output(0, shape), nullptr}, relu.alpha, relu.dropout};
    const int64_t planes = shape[1] / window.block;
    run.each_part(call, shape[0] * planes,
                  FilterJob<ReluSource>{{job},
                                        call.input(2, {shape[1], 1, 3, 3}),
                                        call.output(1, filtered),
                                        call.output(2, {shape[0], shape[1], 1, 1}),
                                        planes,
                                        shape[2],
                                        shape[3],
                                        window});
  }
};

struct FilteredFirstDropoutOp {
  static constexpr const char* name = "FilteredFirstDropout";
  static constexpr ort::ElementType inputs[] = {float32, float32};
  static constexpr size_t outputs = 1, in_place = 0;
  Dropout dropout;
  Window window;
  explicit FilteredFirstDropoutOp(Attributes given) : dropout(given.rate("rate")), window(given) {}

  template <class Backend>
  void compute(const Call& call, const Backend& run) const {
    const Shape &shape = call.shape, filtered = filtered_shape(shape, window);
    const int64_t planes = shape[1] / window.block;
    run.each_part(call, shape[0] * planes,
                  FilterJob<FirstDropoutSource>{{call.input(0, shape), dropout},
                                                call.input(1, {shape[1], 1, 3, 3}),
                                                call.output(0, filtered),
                                                nullptr,
                                                planes,
                                                shape[2],
                                                shape[3],
                                                window});
  }
};

}  // namespace ap2
