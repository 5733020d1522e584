// SoftmaxMoments, for the CPU. Under CUDA it stays an ONNX function.
#pragma once

#include <algorithm>
#include <memory>

#include "ops.h"

namespace ap2 {

struct SoftmaxJob {
  const float *mean, *deviations;
  float *probabilities, *variances, *entropy, *information;
  int64_t classes, points;
  float coldness;  // 1 / temperature
};

// Vectors run along the points. `scratch` holds 3 + classes rows of them.
AP2_INLINE void softmax_moments(const SoftmaxJob job, int64_t image, float* scratch) {
  const int64_t points = job.points;
  float *peak = scratch, *total = peak + points, *weighted = total + points,
        *exponentials = weighted + points;
  const float* means = job.mean + image * job.classes;
  const float* deviations = job.deviations + image * job.classes * points;
  std::fill(peak, total, -INFINITY);
  std::fill(total, exponentials, 0.0f);

  for (int64_t k = 0; k < job.classes; ++k) {
    const float mean = means[k], *deviation = deviations + k * points;
#pragma omp simd
    for (int64_t q = 0; q < points; ++q) peak[q] = larger(peak[q], mean + deviation[q]);
  }
  for (int64_t k = 0; k < job.classes; ++k) {
    const float mean = means[k], *deviation = deviations + k * points;
#pragma omp simd
    for (int64_t q = 0; q < points; ++q) {
      const float z = larger(-87.0f, (mean + deviation[q] - peak[q]) * job.coldness), e = exp_of_negative(z);
      exponentials[k * points + q] = e;
      total[q] += e;
      weighted[q] += e * z;
    }
  }
  float point_entropy = 0, *share = peak;  // the peaks are no longer needed
#pragma omp simd reduction(+ : point_entropy)
  for (int64_t q = 0; q < points; ++q) {
    point_entropy += log_of_positive(total[q]) - weighted[q] / total[q];
    share[q] = 1 / total[q];
  }

  double entropy = 0;
  for (int64_t k = 0; k < job.classes; ++k) {
    float *p = exponentials + k * points, sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t q = 0; q < points; ++q) {
      p[q] *= share[q];
      sum += p[q];
    }
    const float average = sum / points;
#pragma omp simd reduction(+ : squares)
    for (int64_t q = 0; q < points; ++q) squares += (p[q] - average) * (p[q] - average);
    job.probabilities[image * job.classes + k] = average;
    job.variances[image * job.classes + k] = squares / points;
    entropy -= average * log_of_positive(larger(1e-37f, average));
  }
  job.entropy[image] = larger(0, entropy);
  job.information[image] = larger(0, entropy - point_entropy / points);
}

// A row is one image. It cannot be split, so the task in which it begins does all of it.
AP2_INLINE void walk(const SoftmaxJob& job, int64_t columns, int64_t begin, int64_t end) {
  const int64_t first = (begin + columns - 1) / columns, last = (end - 1) / columns;
  if (first > last) return;
  const std::unique_ptr<float[]> scratch(new float[(3 + job.classes) * job.points]);
  for (int64_t image = first; image <= last; ++image) softmax_moments(job, image, scratch.get());
}

struct SoftmaxOp {
  static constexpr const char* name = "SoftmaxMoments";
  static constexpr ort::ElementType inputs[] = {float32, float32, float32};
  static constexpr size_t outputs = 4;
  explicit SoftmaxOp(Attributes) {}

  template <class Backend>
  void compute(const Call& call, const Backend& run) const {
    const Shape shape = call.shape_of(1);
    require(shape.size() == 3 && size_of(shape, 1) > 0, "deviations must be [images, classes, points]");
    const Shape each_image{shape[0]}, each_class{shape[0], shape[1]};
    const float temperature = *call.input(2, {1});
    require(temperature > 0, "the temperature must be positive");
    const SoftmaxJob job{call.input(0, each_class),
                         call.input(1, shape),
                         call.output(0, each_class),
                         call.output(1, each_class),
                         call.output(2, each_image),
                         call.output(3, each_image),
                         shape[1],
                         shape[2],
                         1 / temperature};
    run(call, Grid{shape[0], size_of(shape, 1)}, job);
  }
};

}  // namespace ap2
