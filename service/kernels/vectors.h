// Sums on the CPU. Left to itself, the compiler keeps a single vector of partial sums, or keeps them in
// memory.
#pragma once

#include "arithmetic.h"

namespace ap2 {

// A vector that is wider than the registers is slow, and NEON's hold four floats.
#ifdef __x86_64__
constexpr int span = 8;
#else
constexpr int span = 4;
#endif

// It may lie at any float's address.
typedef float Vector __attribute__((vector_size(4 * span), aligned(4), may_alias));

AP2_INLINE const Vector* vectors(const float* floats) { return reinterpret_cast<const Vector*>(floats); }
AP2_INLINE Vector* vectors(float* floats) { return reinterpret_cast<Vector*>(floats); }

AP2_INLINE float dot(const float* a, const float* b, int64_t count) {
  Vector sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * span <= count; i += 4 * span) {
    for (int v = 0; v < 4; ++v) sums[v] += vectors(a + i)[v] * vectors(b + i)[v];
  }
  for (; i + span <= count; i += span) sums[0] += *vectors(a + i) * *vectors(b + i);
  const Vector all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  float sum = 0;
  for (int lane = 0; lane < span; lane += 4)
    sum += (all[lane] + all[lane + 1]) + (all[lane + 2] + all[lane + 3]);
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

}  // namespace ap2
