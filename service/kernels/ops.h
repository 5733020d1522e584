// The ops of the layers. Each reads its attributes, checks shapes and hands a job to either backend.
#pragma once

#include "binding.h"
#include "jobs.h"
#include "readouts.h"

namespace ap2 {

using ort::float32;

inline MomentsIn moments_in(const Call& call, size_t first, const Shape& shape) {
  return {call.input(first, shape), call.input(first + 1, shape)};
}

inline MomentsOut moments_out(const Call& call, const Shape& shape) {
  return {call.output(0, shape), call.output(1, shape)};
}

inline Grid flat(const Shape& shape) { return {1, size_of(shape)}; }

struct ReluOp {
  static constexpr const char* name = "Relu";
  static constexpr ort::ElementType inputs[] = {float32, float32};
  static constexpr size_t outputs = 2, in_place = 2;
  float alpha;
  Dropout dropout;
  explicit ReluOp(Attributes given) : alpha(given.real("alpha")), dropout(given.rate("dropout")) {}

  template <class Backend>
  void compute(const Call& call, const Backend& run) const {
    const Shape& shape = call.shape;
    run(call, flat(shape), ReluJob{moments_in(call, 0, shape), moments_out(call, shape), alpha, dropout});
  }
};

struct GeluOp {
  static constexpr const char* name = "Gelu";
  static constexpr ort::ElementType inputs[] = {float32, float32};
  static constexpr size_t outputs = 2, in_place = 2;
  explicit GeluOp(Attributes) {}

  template <class Backend>
  void compute(const Call& call, const Backend& run) const {
    run(call, flat(call.shape), GeluJob{moments_in(call, 0, call.shape), moments_out(call, call.shape)});
  }
};

struct DropoutOp {
  static constexpr const char* name = "Dropout";
  static constexpr ort::ElementType inputs[] = {float32, float32};
  static constexpr size_t outputs = 1, in_place = 0;
  Dropout dropout;
  explicit DropoutOp(Attributes given) : dropout(given.rate("rate")) {}

  template <class Backend>
  void compute(const Call& call, const Backend& run) const {
    const Shape& shape = call.shape;
    run(call, flat(shape), DropoutJob{moments_in(call, 0, shape), call.output(0, shape), dropout});
  }
};

struct FirstDropoutOp {
  static constexpr const char* name = "FirstDropout";
  static constexpr ort::ElementType inputs[] = {float32};
  static constexpr size_t outputs = 1, in_place = 0;
  Dropout dropout;
  explicit FirstDropoutOp(Attributes given) : dropout(given.rate("rate")) {}

  template <class Backend>
  void compute(const Call& call, const Backend& run) const {
    const Shape& shape = call.shape;
    run(call, flat(shape), FirstDropoutJob{call.input(0, shape), call.output(0, shape), dropout});
  }
};

struct MaxOp {
  static constexpr const char* name = "Max";
  static constexpr ort::ElementType inputs[] = {float32, float32, float32, float32};
  static constexpr size_t outputs = 2, in_place = 0;
  explicit MaxOp(Attributes) {}

  template <class Backend>
  void compute(const Call& call, const Backend& run) const {
    const Shape& shape = call.shape;
    const MaxJob job{moments_in(call, 0, shape), moments_in(call, 2, shape), moments_out(call, shape)};
    run(call, flat(shape), job);
  }
};

struct MaxPoolOp {
  static constexpr const char* name = "MaxPool2x2";
  static constexpr ort::ElementType inputs[] = {float32, float32};
  static constexpr size_t outputs = 2, in_place = 0;
  int64_t block;
  explicit MaxPoolOp(Attributes given) : block(given.block()) {}

  template <class Backend>
  void compute(const Call& call, const Backend& run) const {
    const Shape& shape = call.shape;
    require(shape.size() == 4 && shape[1] % block == 0, "the inputs must be NCHW, in whole blocks");
    const Shape pooled{shape[0], shape[1], shape[2] / 2, shape[3] / 2};
    const MaxPoolJob job{moments_in(call, 0, shape), moments_out(call, pooled), shape[2], shape[3], block};
    run(call, Grid{pooled[0] * pooled[1] / block * pooled[2], pooled[3] * block}, job);
  }
};

struct SampleDropoutOp {
  static constexpr const char* name = "SampleDropout";
  static constexpr ort::ElementType inputs[] = {float32, ort::int64};
  static constexpr size_t outputs = 1, in_place = 1;
  float rate;
  int64_t site, block;
  explicit SampleDropoutOp(Attributes given)
      : rate(given.rate("rate")), site(given.whole("site")), block(given.block()) {}

  template <class Backend>
  void compute(const Call& call, const Backend& run) const {
    const Shape& shape = call.shape;
    require(!shape.empty(), "x needs an axis of samples");
    require(block == 1 || (shape.size() == 4 && shape[1] % block == 0), "x must be NCHW, in whole blocks");
    const int64_t rows_per_key = block == 1 ? 1 : shape[1] / block;
    const int64_t columns = block == 1 ? size_of(shape, 1) : size_of(shape, 2) * block;
    const SampleDropoutJob job{call.input(0, shape),   call.input<int64_t>(1, {shape[0]}),
                               call.output(0, shape),  site,
                               rows_per_key,           columns,
                               __builtin_ctzll(block), rate * Stream::levels,
                               Dropout(rate).scale};
    run(call, Grid{shape[0] * rows_per_key, columns}, job);
  }
};

struct SampleNormalOp {
  static constexpr const char* name = "SampleNormal";
  static constexpr ort::ElementType inputs[] = {float32, ort::int64};
  static constexpr size_t outputs = 1, in_place = 0;
  int64_t site;
  explicit SampleNormalOp(Attributes given) : site(given.whole("site")) {}

  template <class Backend>
  void compute(const Call& call, const Backend& run) const {
    const Shape& shape = call.shape;
    require(!shape.empty(), "x needs an axis of samples");
    const Grid grid{shape[0], size_of(shape, 1)};
    run(call, grid,
        SampleNormalJob{call.input<int64_t>(1, {shape[0]}), call.output(0, shape), site, grid.columns});
  }
};

template <class Backend, class... Further>
ort::Status* register_all(ort::SessionOptions* options, const ort::ApiBase* base) {
  return register_ops<Backend, ReluOp, GeluOp, DropoutOp, FirstDropoutOp, MaxOp, MaxPoolOp, SampleDropoutOp,
                      SampleNormalOp, SoftmaxOp, NearestOp, Further...>(options, base);
}

}  // namespace ap2
