// Elementary functions with no branches and no library calls, so that loops over them vectorise.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define AP2_INLINE __host__ __device__ __forceinline__
#else
// Forced inlining lets one source take on the instruction set of each loop that calls it.
#define AP2_INLINE inline __attribute__((always_inline))
#define AP2_INLINE_LAMBDA __attribute__((always_inline))
#endif

namespace ap2 {

template <class To, class From>
AP2_INLINE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Gives `b` when either is NaN.
AP2_INLINE float larger(float a, float b) { return a > b ? a : b; }

// These two compare bits as integers. Given floats and a constant, GCC splits the code that follows into
// two cases and blends them, at twice the cost.
AP2_INLINE float positive_part(float x) {
  const int32_t bits = same_bits<int32_t>(x);
  return same_bits<float>(bits > 0 ? bits : 0);
}

// For x >= 0. NaN gives the cap.
AP2_INLINE float capped(float x, float cap) {
  const uint32_t bits = same_bits<uint32_t>(x), cap_bits = same_bits<uint32_t>(cap);
  return same_bits<float>(bits < cap_bits ? bits : cap_bits);
}

// Coefficients run from the highest power down.
AP2_INLINE float polynomial(float, float constant) { return constant; }
template <class... Lower>
AP2_INLINE float polynomial(float x, float highest, float next, Lower... lower) {
  return polynomial(x, highest * x + next, lower...);
}

AP2_INLINE float eighth_power(float x) {
  const float square = x * x, fourth = square * square;
  return fourth * fourth;
}

// e^x for x from -87, the edge of normal floats, to 0: as 2^n e^r with |r| <= ln(2)/2.
AP2_INLINE float exp_within_range(float x) {
  constexpr float rounder = 12582912.0f + 127;  // adding it leaves n and the exponent's bias in the low bits
  const float shifted = x * 1.44269504f + rounder, n = shifted - rounder;
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  const float series = polynomial(r, 1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1.0f, 1.0f);
  return series * same_bits<float>(same_bits<uint32_t>(shifted) << 23);
}

// It stops falling at e^-87.
AP2_INLINE float exp_of_negative(float x) { return exp_within_range(larger(-87.0f, x)); }

// ln x for a positive normal x = 2^n m, with m between sqrt(1/2) and sqrt(2), by the series of atanh.
AP2_INLINE float log_of_positive(float x) {
  const uint32_t bits = same_bits<uint32_t>(x);
  const int32_t n = int32_t(bits - 0x3f3504f3u) >> 23;
  const float m = same_bits<float>(bits - (uint32_t(n) << 23));
  const float s = (m - 1) / (m + 1);
  return float(n) * 0.693147181f + s * polynomial(s * s, 2 / 9.0f, 2 / 7.0f, 2 / 5.0f, 2 / 3.0f, 2.0f);
}

// cos(2 pi u) for u in [0, 1], as the sine of an angle within a quarter turn of zero.
AP2_INLINE float cos_of_turn(float u) {
  const float y = (fabsf(u - 0.5f) - 0.25f) * 6.28318531f;
  return y * polynomial(y * y, -1 / 39916800.0f, 1 / 362880.0f, -1 / 5040.0f, 1 / 120.0f, -1 / 6.0f, 1.0f);
}

}  // namespace ap2
