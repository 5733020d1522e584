// Sums on the CPU. Left to itself, the compiler keeps a single vector of partial sums, or keeps them in
// memory.
#pragma once

#include "arithmetic.h"

namespace ap2 {

// Eight floats at any address.
typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));

AP2_INLINE const Eight* eights(const float* floats) { return reinterpret_cast<const Eight*>(floats); }
AP2_INLINE Eight* eights(float* floats) { return reinterpret_cast<Eight*>(floats); }

AP2_INLINE float dot(const float* a, const float* b, int64_t count) {
  typedef float Four __attribute__((vector_size(16)));
  Eight sums[4] = {};
  int64_t i = 0;
  for (; i + 32 <= count; i += 32) {
    for (int v = 0; v < 4; ++v) sums[v] += eights(a + i)[v] * eights(b + i)[v];
  }
  for (; i + 8 <= count; i += 8) sums[0] += *eights(a + i) * *eights(b + i);
  const Eight s = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  const Four half = Four{s[0], s[1], s[2], s[3]} + Four{s[4], s[5], s[6], s[7]};
  float sum = (half[0] + half[2]) + (half[1] + half[3]);
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

}  // namespace ap2
