// The ops that end an ap2 graph and sum over a whole image. Here are their checks and the formulas for one
// term; readouts_cpu.h and readouts_cuda.h each add the terms up in their own order.
#pragma once

#include "binding.h"
#include "formulas.h"

namespace ap2 {

// One logit after the head's amendments: at point q it is mean + deviation(q).
struct Logit {
  float mean, std;
  const float *points, *mixing, *basis;
  int64_t rank, count;

  AP2_INLINE float deviation(int64_t q) const {
    float sum = points[q];
    for (int64_t r = 0; r < rank; ++r) sum += mixing[r] * basis[r * count + q];
    return std * sum;
  }
};

AP2_INLINE float entropy_term(float probability) {
  return -probability * log_of_positive(larger(1e-37f, probability));
}

struct SoftmaxJob {
  const float *mean, *variance, *amendments, *basis, *points, *temperature;
  float *probabilities, *variances, *entropy, *information, *logit_means, *logit_variances;
  int64_t classes, rank, count;  // `count` is that of the points

  AP2_INLINE float coldness() const { return 1 / *temperature; }

  AP2_INLINE Logit logit(int64_t image, int64_t k) const {
    const int64_t i = image * classes + k;
    const float *amendment = amendments + i * (2 + rank), std = sqrtf(variance[i] + 1e-20f);
    return {mean[i] + std * amendment[0],
            std * expf(amendment[1]),
            points + k * count,
            amendment + 2,
            basis,
            rank,
            count};
  }

  // `squares` is the sum of the squared deviations.
  AP2_INLINE void store_logit(int64_t image, int64_t k, float mean, float squares) const {
    logit_means[image * classes + k] = mean * coldness();
    logit_variances[image * classes + k] = squares / count * coldness() * coldness();
  }

  AP2_INLINE void store_probability(int64_t image, int64_t k, Moments probability) const {
    probabilities[image * classes + k] = probability.mean;
    variances[image * classes + k] = probability.variance;
  }

  AP2_INLINE void store_entropies(int64_t image, float of_mean, float summed_over_points) const {
    entropy[image] = larger(0, of_mean);
    information[image] = larger(0, of_mean - summed_over_points / count);
  }
};

struct SoftmaxOp {
  static constexpr const char* name = "GaussianSoftmax";
  static constexpr ort::ElementType inputs[] = {ort::float32, ort::float32, ort::float32,
                                                ort::float32, ort::float32, ort::float32};
  static constexpr size_t outputs = 6, in_place = 0;
  explicit SoftmaxOp(Attributes) {}

  template <class Backend>
  void compute(const Call& call, const Backend& run) const {
    const Shape &shape = call.shape, basis = call.shape_of(3);
    require(shape.size() == 2 && shape[1] > 0, "the mean must be [images, classes]");
    require(basis.size() == 2 && size_of(basis) > 0, "the basis must be [rank, points]");
    const int64_t images = shape[0], classes = shape[1], rank = basis[0], count = basis[1];
    const Shape each_image{images};
    const float* temperature = call.input(5, {1});
    if constexpr (Backend::on_host) require(*temperature > 0, "the temperature must be positive");
    run.each_part(
        call, images,
        SoftmaxJob{call.input(0, shape), call.input(1, shape), call.input(2, {images, classes, 2 + rank}),
                   call.input(3, basis), call.input(4, {classes, count}), temperature, call.output(0, shape),
                   call.output(1, shape), call.output(2, each_image), call.output(3, each_image),
                   call.output(4, shape), call.output(5, shape), classes, rank, count});
  }
};

struct NearestJob {
  const float *features, *offset, *floor, *centre, *scale, *projection, *class_weight, *class_bias;
  float* distance;
  int64_t width, rank, classes;

  AP2_INLINE float standardised(int64_t image, int64_t i) const {
    const float x = larger(*floor, features[image * width + i] + offset[i]);
    const float overflow = x - x;  // the logarithm would hide an infinity or a NaN
    return (log_of_positive(x) + overflow - centre[i]) * scale[i];
  }
};

struct NearestOp {
  static constexpr const char* name = "NearestClass";
  static constexpr ort::ElementType inputs[] = {ort::float32, ort::float32, ort::float32, ort::float32,
                                                ort::float32, ort::float32, ort::float32, ort::float32};
  static constexpr size_t outputs = 1, in_place = 0;
  explicit NearestOp(Attributes) {}

  template <class Backend>
  void compute(const Call& call, const Backend& run) const {
    const Shape &shape = call.shape, projection = call.shape_of(5), bias = call.shape_of(7);
    require(shape.size() == 2, "the features must be [images, features]");
    require(projection.size() == 2 && bias.size() == 1,
            "the projection must have two axes, and the bias one");
    const int64_t images = shape[0], width = shape[1], rank = projection[0], classes = bias[0];
    const Shape each_feature{width};
    run.each_part(call, images,
                  NearestJob{call.input(0, shape), call.input(1, each_feature), call.input(2, {}),
                             call.input(3, each_feature), call.input(4, each_feature),
                             call.input(5, {rank, width}), call.input(6, {classes, width}),
                             call.input(7, bias), call.output(0, {images}), width, rank, classes});
  }
};

}  // namespace ap2
