// Ops that only a graph lowered for the CPU has (ap2serve/backend/fusing.py): Relu or FirstDropout, and then a
// 3x3 depthwise convolution of the variance, which is filtered while its last three lines are still in cache.
#pragma once

#include "loops.h"
#include "ops.h"

namespace ap2 {

// A source turns a line of the input, from element `first` on, into a line of variances.
struct ReluSource {
  static constexpr bool has_means = true;
  ReluJob job;

  AP2_INLINE void line(int64_t first, int64_t length, float* variances) const {
    walk_row(ReluJob{job.in + first, {job.out.mean + first, variances}, job.alpha, job.dropout}, 0, length);
  }
};

struct FirstDropoutSource {
  static constexpr bool has_means = false;
  const float* mean;
  Dropout dropout;

  AP2_INLINE void line(int64_t first, int64_t length, float* variances) const {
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

template <class Source>
int64_t scratch_size(const FilterJob<Source>& job) {
  return 4 * (job.width + 2 * job.window.pad) * job.window.block;
}

template <int64_t block>
AP2_INLINE void filter_line(const float* const (&lines)[3], const float (&taps)[9][block], int64_t stride,
                            int64_t places, float* out) {
  for (int64_t x = 0; x < places; ++x) {
#pragma omp simd
    for (int64_t c = 0; c < block; ++c) {
      float sums[3];
#pragma GCC unroll 3
      for (int y = 0; y < 3; ++y) {
        const float* left = lines[y] + x * stride * block + c;
        sums[y] = taps[3 * y][c] * left[0] + taps[3 * y + 1][c] * left[block] +
                  taps[3 * y + 2][c] * left[2 * block];
      }
      out[x * block + c] = sums[0] + sums[1] + sums[2];
    }
  }
}

// `ring` holds the last three padded lines, and after them the means' sums down each column. A line is stored
// only after the input's line of that number was read, so the outputs may take the inputs' place.
template <int64_t block, class Source>
AP2_INLINE void filter_plane(const FilterJob<Source> job, int64_t plane, float* ring) {
  const auto [_, stride, pad] = job.window;
  const int64_t length = job.width * block, padded = length + 2 * pad * block;
  const int64_t places = job.window.places(job.width);
  float taps[9][block], *sums = ring + 3 * padded;
  memcpy(taps, job.taps + plane % job.planes_per_image * 9 * block, sizeof taps);
  std::fill_n(ring, 4 * padded, 0.0f);
  float* out = job.filtered + plane * job.window.places(job.height) * places * block;

  for (int64_t y = pad, due = 2; y < job.height + 2 * pad; ++y) {  // counting the padding
    float* newest = ring + y % 3 * padded;
    if (y < job.height + pad) {
      const int64_t first = (plane * job.height + y - pad) * length;
      job.source.line(first, length, newest + pad * block);
      if constexpr (Source::has_means) {
#pragma omp simd
        for (int64_t i = 0; i < length; ++i) sums[i] += job.source.job.out.mean[first + i];
      }
    } else {
      std::fill_n(newest, padded, 0.0f);
    }
    if (y == due) {
      filter_line({ring + (y + 1) % 3 * padded, ring + (y + 2) % 3 * padded, newest}, taps, stride, places,
                  out);
      out += places * block, due += stride;
    }
  }
  if constexpr (Source::has_means) {
    for (int64_t x = 1; x < job.width; ++x) {
#pragma omp simd
      for (int64_t c = 0; c < block; ++c) sums[c] += sums[x * block + c];
    }
    for (int64_t c = 0; c < block; ++c) job.pooled[plane * block + c] = sums[c] / (job.height * job.width);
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
