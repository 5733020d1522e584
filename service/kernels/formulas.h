// What the ops compute for one element, on the CPU and under CUDA alike.
// ap2serve/bundle/op_definitions.py defines the ops; equation numbers are Shekhovtsov and Flach's (ICLR 2019).
#pragma once

#include "arithmetic.h"

namespace ap2 {

struct Moments {
  float mean, variance;
};

// ReLU and the maximum both rest on the positive part of one Gaussian, the gap between two candidates.
// It is worked out in two steps, `standardise` and `rectify`, which the CPU runs as separate loops.
struct Standardised {
  float deviation;
  float t;  // |mean| / deviation, up to where the tails no longer count in float32
};

AP2_INLINE Standardised standardise(Moments gap) {
  const float deviation = sqrtf(gap.variance);
  return {deviation, capped(fabsf(gap.mean) / deviation, 5.5f)};  // 0/0 lands on the cap too
}

// The terms that (18), (19), (22) and (24) share.
struct Rectified {
  float lean;    // the chance of being on the mean's side of zero, minus a half
  float lift;    // how far the mean of the positive part lies above max(mean, 0)
  float shrink;  // minus the last term of (19), in units of the variance
};

// With g = phi(t) - t Phi(-t), both g^(1/8) and Phi(-t) / g are nearly straight. fit_tails.py fits them,
// which is about as accurate as erf and exp in float32, and less work.
AP2_INLINE Rectified rectify(Standardised gap) {
  const float t = gap.t;
  const float g =
      eighth_power(polynomial(t, 2.686333206e-06f, -2.973279399e-05f, -1.008729222e-05f, 9.647129927e-04f,
                              1.081420175e-03f, -2.085033892e-02f, -1.396655513e-01f, 8.914844607e-01f));
  const float tail = g * polynomial(t, 1.979390916e-04f, -6.922437024e-04f, -8.371581081e-03f,
                                    8.906969332e-02f, 5.707503309e-01f, 1.253315054e+00f);
  return {0.5f - tail, gap.deviation * g, g * (t + g)};
}

// Scaled Bernoulli noise keeps the mean and gives variance (v + p m^2) / (1 - p).
struct Dropout {
  float scale, odds;
  explicit Dropout(float rate) : scale(1 / (1 - rate)), odds(rate / (1 - rate)) {}
  AP2_INLINE float added(float mean) const { return odds * mean * mean; }
  AP2_INLINE float variance(Moments x) const { return x.variance * scale + added(x.mean); }
};

AP2_INLINE Moments gap_of(Moments x) { return {x.mean, positive_part(x.variance)}; }
AP2_INLINE Moments gap_of(Moments a, Moments b) {
  return {a.mean - b.mean, positive_part(a.variance + b.variance)};
}

// (22) and (24), given `r` of gap_of(x).
AP2_INLINE Moments leaky_relu(Moments x, float alpha, Rectified r) {
  const float bend = 1 - alpha, lean = copysignf(r.lean, x.mean);
  const float above = positive_part(x.mean), plain = above + alpha * (x.mean - above);
  const float gain = (1 + alpha * alpha) / 2 + (1 - alpha * alpha) * lean - bend * bend * r.shrink;
  return {plain + bend * r.lift, gap_of(x).variance * positive_part(gain)};
}

// (18) and (19) for independent Gaussians, given `r` of gap_of(a, b).
AP2_INLINE Moments maximum(Moments a, Moments b, Rectified r) {
  const Moments gap = gap_of(a, b);
  const float lean = copysignf(r.lean, gap.mean);
  const float variance = a.variance * (0.5f + lean) + b.variance * (0.5f - lean) - gap.variance * r.shrink;
  return {larger(a.mean, b.mean) + r.lift, positive_part(variance)};
}

AP2_INLINE Moments maximum(Moments a, Moments b) { return maximum(a, b, rectify(standardise(gap_of(a, b)))); }

// GELU's gate Phi(x) has the mean Phi(h), with h = mean / sqrt(1 + variance).
AP2_INLINE Moments gap_of_gate(Moments x) { return {x.mean, positive_part(x.variance) + 1}; }

// Stein's identity, and the first two terms of the Hermite series, given `gap` and `r` of gap_of_gate(x).
AP2_INLINE Moments gelu(Moments x, Standardised gap, Rectified r) {
  const float variance = positive_part(x.variance), sharpness = 1 / gap.deviation, t = gap.t;
  const float narrowing = sharpness * sharpness, density = r.lift * sharpness + t * (0.5f - r.lean);
  const float slope = 0.5f + copysignf(r.lean + t * density * narrowing, x.mean);
  const float lift = variance * density * sharpness, bend = lift * (1 + narrowing * (1 - t * t));
  return {x.mean * (0.5f + copysignf(r.lean, x.mean)) + lift, variance * slope * slope + bend * bend / 2};
}

// The random numbers of one key at one site. Each depends only on its counter, so order is free.
class Stream {
 public:
  static constexpr float levels = 16777216.0f;

  AP2_INLINE Stream(int64_t key, int64_t site) {
    constexpr uint64_t key_stride = 11400714819323198485u, site_stride = 13787848793156543929u;
    const uint64_t plain = uint64_t(key) * key_stride + site_stride;
    const uint64_t sited = plain + uint64_t(site) * site_stride;
    const uint64_t mixed = mix(mix(mix(mix(plain, sited), plain), sited), plain);
    offset_ = uint32_t(mixed >> 32);
    salt_ = uint32_t(mixed) + offset_;
  }

  // A whole number below `levels`.
  AP2_INLINE float draw(uint32_t counter) const {
    const uint32_t plain = counter * 2654435769u + offset_, salted = plain + salt_;
    return float(int32_t(mix(mix(mix(plain, salted), plain), salted) >> 8));
  }

  // Box and Muller's transform.
  AP2_INLINE float normal(uint32_t counter) const {
    const float height = (draw(2 * counter) + 1) / levels, turn = draw(2 * counter + 1) / levels;
    return sqrtf(positive_part(-2 * log_of_positive(height))) * cos_of_turn(turn);
  }

 private:
  template <class Word>
  AP2_INLINE static Word mix(Word x, Word addend) {
    const Word folded = x + (x >> (4 * sizeof(Word)));
    return folded * folded + addend;
  }

  uint32_t offset_, salt_;
};

}  // namespace ap2
