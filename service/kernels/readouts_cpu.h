// How the CPU works through one image of a readout. The compiler vectorises these loops.
#pragma once

#include <algorithm>

#include "readouts.h"

namespace ap2 {

// Logit::deviation at every point, a stretch at a time so that the sums stay in registers.
AP2_INLINE void fill_deviations(const Logit logit, float* deviations) {
  constexpr int64_t stretch = 64;
  int64_t first = 0;
  for (; first + stretch <= logit.count; first += stretch) {
    float sums[stretch];
#pragma GCC unroll 64
    for (int64_t q = 0; q < stretch; ++q) sums[q] = logit.points[first + q];
    for (int64_t r = 0; r < logit.rank; ++r) {
      const float weight = logit.mixing[r], *direction = logit.basis + r * logit.count + first;
#pragma GCC unroll 64
      for (int64_t q = 0; q < stretch; ++q) sums[q] += weight * direction[q];
    }
#pragma GCC unroll 64
    for (int64_t q = 0; q < stretch; ++q) deviations[first + q] = logit.std * sums[q];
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
    float *row = table + k * count, squares = 0;
    fill_deviations(logit, row);
#pragma omp simd reduction(+ : squares)
    for (int64_t q = 0; q < count; ++q) {
      squares += row[q] * row[q];
      row[q] += logit.mean;
      peak[q] = larger(peak[q], row[q]);
    }
    job.store_logit(image, k, logit.mean, squares);
  }
  for (int64_t k = 0; k < job.classes; ++k) {
    float* row = table + k * count;
#pragma omp simd
    for (int64_t q = 0; q < count; ++q) {
      const float z = larger(-87.0f, (row[q] - peak[q]) * coldness), e = exp_of_negative(z);
      row[q] = e;
      total[q] += e;
      weighted[q] += e * z;
    }
  }
  float point_entropy = 0, *share = peak;  // the peaks are no longer needed
#pragma omp simd reduction(+ : point_entropy)
  for (int64_t q = 0; q < count; ++q) {
    point_entropy += log_of_positive(total[q]) - weighted[q] / total[q];
    share[q] = 1 / total[q];
  }

  double entropy = 0;
  for (int64_t k = 0; k < job.classes; ++k) {
    float *p = table + k * count, sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t q = 0; q < count; ++q) {
      p[q] *= share[q];
      sum += p[q];
    }
    const float average = sum / count;
#pragma omp simd reduction(+ : squares)
    for (int64_t q = 0; q < count; ++q) squares += (p[q] - average) * (p[q] - average);
    job.store_probability(image, k, {average, squares / count});
    entropy += entropy_term(average);
  }
  job.store_entropies(image, entropy, point_entropy);
}

// Four rows at a time, so that their sums overlap. Past the last row, that row is repeated.
AP2_INLINE void multiply(const float* matrix, int64_t rows, int64_t width, const float* x, float* products) {
  for (int64_t first = 0; first < rows; first += 4) {
    const int64_t last = rows - 1, r[] = {first, std::min(first + 1, last), std::min(first + 2, last),
                                          std::min(first + 3, last)};
    float a = 0, b = 0, c = 0, d = 0;
#pragma omp simd reduction(+ : a, b, c, d)
    for (int64_t i = 0; i < width; ++i) {
      a += matrix[r[0] * width + i] * x[i];
      b += matrix[r[1] * width + i] * x[i];
      c += matrix[r[2] * width + i] * x[i];
      d += matrix[r[3] * width + i] * x[i];
    }
    products[r[0]] = a, products[r[1]] = b, products[r[2]] = c, products[r[3]] = d;
  }
}

inline int64_t scratch_size(const NearestJob& job) { return job.width + std::max(job.rank, job.classes); }

AP2_INLINE void work_through(const NearestJob job, int64_t image, float* scratch) {
  float *x = scratch, *products = x + job.width, length = 0, nearest = INFINITY;
#pragma omp simd reduction(+ : length)
  for (int64_t i = 0; i < job.width; ++i) {
    x[i] = job.standardised(image, i);
    length += x[i] * x[i];
  }
  multiply(job.projection, job.rank, job.width, x, products);
  float discount = 0;
  for (int64_t r = 0; r < job.rank; ++r) discount += products[r] * products[r];
  multiply(job.class_weight, job.classes, job.width, x, products);
  for (int64_t k = 0; k < job.classes; ++k) nearest = std::min(nearest, products[k] + job.class_bias[k]);
  job.distance[image] = length - discount + nearest;
}

}  // namespace ap2
