// How the CPU works through one image of a readout.
#pragma once

#include <algorithm>

#include "readouts.h"
#include "vectors.h"

namespace ap2 {

// Logit::deviation at every point, a stretch at a time so that the sums stay in registers.
AP2_INLINE void fill_deviations(const Logit logit, float* deviations) {
  constexpr int held = 8;
  int64_t first = 0;
  for (; first + held * span <= logit.count; first += held * span) {
    Vector sums[held];
    for (int v = 0; v < held; ++v) sums[v] = vectors(logit.points + first)[v];
    for (int64_t r = 0; r < logit.rank; ++r) {
      const Vector* direction = vectors(logit.basis + r * logit.count + first);
      for (int v = 0; v < held; ++v) sums[v] += logit.mixing[r] * direction[v];
    }
    for (int v = 0; v < held; ++v) vectors(deviations + first)[v] = logit.std * sums[v];
  }
  for (int64_t q = first; q < logit.count; ++q) deviations[q] = logit.deviation(q);
}

inline int64_t scratch_size(const SoftmaxJob& job) { return (3 + job.classes) * job.count; }

// Vectors run along the points. A class's row of `table` holds its logits, and then their exponentials.
AP2_INLINE void work_through(const SoftmaxJob job, int64_t image, float* scratch) {
  const int64_t count = job.count;
  const float coldness = job.coldness();
  float *peak = scratch, *total = peak + count, *weighted = total + count, *table = weighted + count;
  std::fill(peak, total, -INFINITY);
  std::fill(total, table, 0.0f);

  for (int64_t k = 0; k < job.classes; ++k) {
    const Logit logit = job.logit(image, k);
    float* row = table + k * count;
    fill_deviations(logit, row);
    job.store_logit(image, k, logit.mean, dot(row, row, count));
#pragma omp simd
    for (int64_t q = 0; q < count; ++q) {
      row[q] += logit.mean;
      peak[q] = larger(peak[q], row[q]);
    }
  }
  for (int64_t k = 0; k < job.classes; ++k) {
    float* row = table + k * count;
#pragma omp simd
    for (int64_t q = 0; q < count; ++q) {
      const float z = larger(-87.0f, (row[q] - peak[q]) * coldness), e = exp_within_range(z);
      row[q] = e;
      total[q] += e;
      weighted[q] += e * z;
    }
  }
  float point_entropy = 0, *share = peak;  // the peaks are no longer needed
#pragma omp simd reduction(+ : point_entropy)
  for (int64_t q = 0; q < count; ++q) {
    share[q] = 1 / total[q];
    point_entropy += log_of_positive(total[q]) - weighted[q] * share[q];
  }

  double entropy = 0;
  for (int64_t k = 0; k < job.classes; ++k) {
    float* row = table + k * count;
    const float average = dot(row, share, count) / count;
#pragma omp simd
    for (int64_t q = 0; q < count; ++q) row[q] = row[q] * share[q] - average;
    job.store_probability(image, k, {average, dot(row, row, count) / count});
    entropy += entropy_term(average);
  }
  job.store_entropies(image, entropy, point_entropy);
}

inline int64_t scratch_size(const NearestJob& job) { return job.width; }

AP2_INLINE void work_through(const NearestJob job, int64_t image, float* x) {
  const int64_t width = job.width;
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) x[i] = job.standardised(image, i);
  float discount = 0, nearest = INFINITY;
  for (int64_t r = 0; r < job.rank; ++r) {
    const float product = dot(job.projection + r * width, x, width);
    discount += product * product;
  }
  for (int64_t k = 0; k < job.classes; ++k)
    nearest = std::min(nearest, dot(job.class_weight + k * width, x, width) + job.class_bias[k]);
  job.distance[image] = dot(x, x, width) - discount + nearest;
}

}  // namespace ap2
