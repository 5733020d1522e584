// How a GPU works through a readout: one block of threads takes one image.
// Every thread of a warp reaches every shuffle, and every thread of a block every barrier.
#pragma once

#include <cfloat>

#include "readouts.h"

namespace ap2 {

// With as many warps as a warp has lanes, one warp can combine the results of all.
constexpr int lanes = 32, warps = 32, threads_per_image = lanes * warps;

struct Add {
  template <class Number>
  __device__ Number operator()(Number a, Number b) const {
    return a + b;
  }
};

struct Least {
  __device__ float operator()(float a, float b) const { return a < b ? a : b; }
};

// Every thread gets the result of these two.
template <class Number, class Combine = Add>
__device__ Number over_warp(Number x, Combine combine = {}) {
  for (int step = lanes / 2; step > 0; step /= 2) x = combine(x, __shfl_xor_sync(0xffffffffu, x, step));
  return x;
}

template <class Combine = Add>
__device__ float over_block(float x, Combine combine = {}) {
  __shared__ float of_warp[warps];
  x = over_warp(x, combine);
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % lanes == 0) of_warp[threadIdx.x / lanes] = x;
  __syncthreads();
  return over_warp(of_warp[threadIdx.x % lanes], combine);
}

// The softmax's denominator at one point, over some of the classes: the sum of exp(coldness (logit - peak)).
struct Denominator {
  float peak, total;

  __device__ void add(Denominator other, float coldness) {
    const float highest = larger(peak, other.peak);
    total = total * exp_of_negative((peak - highest) * coldness) +
            other.total * exp_of_negative((other.peak - highest) * coldness);
    peak = highest;
  }
};

// Each point needs a thread. With threads to spare, several groups share out a point's classes.
inline void check_fits(const SoftmaxJob& job) {
  require(job.count <= threads_per_image, "the CUDA kernel takes at most 1024 points");
}

// The logits are worked out twice, since for many classes they would not fit in shared memory.
__global__ void __launch_bounds__(threads_per_image) read_out(SoftmaxJob job) {
  __shared__ Denominator denominators[threads_per_image];
  const int64_t image = blockIdx.x;
  const int thread = threadIdx.x, count = int(job.count), groups = threads_per_image / count;
  const float coldness = job.coldness();

  Denominator own{-FLT_MAX, 0};
  if (thread < groups * count) {
    for (int64_t k = thread / count; k < job.classes; k += groups) {
      const Logit logit = job.logit(image, k);
      own.add({logit.mean + logit.deviation(thread % count), 1}, coldness);
    }
  }
  denominators[thread] = own;
  __syncthreads();
  if (thread < count) {
    for (int group = 1; group < groups; ++group) own.add(denominators[group * count + thread], coldness);
    denominators[thread] = own;
  }
  __syncthreads();

  float entropy = 0, point_entropy = thread < count ? log_of_positive(own.total) : 0;
  for (int64_t k = thread / lanes; k < job.classes; k += warps) {
    const Logit logit = job.logit(image, k);
    float squared_deviations = 0, weighted = 0;
    double sum = 0, squares = 0;  // the variance is their difference
    for (int q = thread % lanes; q < count; q += lanes) {
      const float deviation = logit.deviation(q);
      const float z = larger(-87.0f, (logit.mean + deviation - denominators[q].peak) * coldness);
      const float p = exp_of_negative(z) / denominators[q].total;
      squared_deviations += deviation * deviation;
      weighted += p * z;
      sum += p;
      squares += double(p) * p;
    }
    point_entropy -= weighted;
    squared_deviations = over_warp(squared_deviations);
    const double average = over_warp(sum) / count, variance = over_warp(squares) / count - average * average;
    if (thread % lanes == 0) {
      job.store_logit(image, k, logit.mean, squared_deviations);
      job.store_probability(image, k, {float(average), larger(0, float(variance))});
      entropy += entropy_term(float(average));
    }
  }
  entropy = over_block(entropy);
  point_entropy = over_block(point_entropy);
  if (thread == 0) job.store_entropies(image, entropy, point_entropy);
}

inline void check_fits(const NearestJob&) {}

// A warp takes a row of the projection or of the classes' weights.
__global__ void __launch_bounds__(threads_per_image) read_out(NearestJob job) {
  constexpr int kept = 8192;  // any further features are worked out afresh for each row
  __shared__ float standardised[kept];
  const int64_t image = blockIdx.x;
  const int thread = threadIdx.x;

  float length = 0, discount = 0, nearest = INFINITY;
  for (int64_t i = thread; i < job.width; i += threads_per_image) {
    const float x = job.standardised(image, i);
    if (i < kept) standardised[i] = x;
    length += x * x;
  }
  __syncthreads();

  for (int64_t row = thread / lanes; row < job.rank + job.classes; row += warps) {
    const int64_t k = row - job.rank;
    const float* weights = k < 0 ? job.projection + row * job.width : job.class_weight + k * job.width;
    float product = 0;
    for (int64_t i = thread % lanes; i < job.width; i += lanes)
      product += weights[i] * (i < kept ? standardised[i] : job.standardised(image, i));
    product = over_warp(product);
    if (k >= 0) nearest = Least{}(nearest, product + job.class_bias[k]);
    if (k < 0 && thread % lanes == 0) discount += product * product;
  }
  length = over_block(length);
  discount = over_block(discount);
  nearest = over_block(nearest, Least{});
  if (thread == 0) job.distance[image] = length - discount + nearest;
}

}  // namespace ap2
