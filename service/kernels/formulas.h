// What the ops compute for one element, on the CPU and under CUDA alike.
// ap2serve/ops/functions.py defines the ops; equation numbers are Shekhovtsov and Flach's (ICLR 2019).
#pragma once

#include "arithmetic.h"

namespace ap2 {

struct Moments {
  float mean, variance;
};

// The terms that (18), (19), (22) and (24) share, for a Gaussian with mean `gap` and variance `spread`.
struct Rectified {
  float lean;    // the chance of being above zero, minus a half
  float lift;    // how far the mean of the positive part lies above max(gap, 0)
  float shrink;  // minus the last term of (19), in units of the variance
};

// With t = |gap| / std, both Phi(-t) and g = phi(t) - t Phi(-t) are eighth powers of nearly straight
// curves. fit_tails.py fits those, which is as accurate as erf and exp in float32, at half the work.
AP2_INLINE Rectified rectify(float gap, float spread) {
  const float deviation = sqrtf(spread);
  const float t = capped(fabsf(gap) / deviation, 5.5f);  // 0/0 lands on the cutoff too
  const float tail =
      eighth_power(septic(t, 3.902831236e-06f, -4.322400846e-05f, -6.649432883e-06f, 1.557254921e-03f,
                          -7.081023945e-04f, -3.191608123e-02f, -9.145900611e-02f, 9.170040624e-01f));
  const float g =
      eighth_power(septic(t, 2.686333206e-06f, -2.973279399e-05f, -1.008729222e-05f, 9.647129927e-04f,
                          1.081420175e-03f, -2.085033892e-02f, -1.396655513e-01f, 8.914844607e-01f));
  return {copysignf(0.5f - tail, gap), deviation * g, g * (t + g)};
}

// Scaled Bernoulli noise keeps the mean and gives variance (v + p m^2) / (1 - p).
struct Dropout {
  float scale, odds;
  explicit Dropout(float rate) : scale(1 / (1 - rate)), odds(rate / (1 - rate)) {}
  AP2_INLINE float added(float mean) const { return odds * mean * mean; }
  AP2_INLINE float variance(Moments x) const { return x.variance * scale + added(x.mean); }
};

// (22) and (24).
AP2_INLINE Moments leaky_relu(Moments x, float alpha) {
  const float spread = positive_part(x.variance), bend = 1 - alpha;
  const Rectified r = rectify(x.mean, spread);
  const float above = positive_part(x.mean), plain = above + alpha * (x.mean - above);
  const float gain = (1 + alpha * alpha) / 2 + (1 - alpha * alpha) * r.lean - bend * bend * r.shrink;
  return {plain + bend * r.lift, spread * positive_part(gain)};
}

// (18) and (19), for independent Gaussians.
AP2_INLINE Moments maximum(Moments a, Moments b) {
  const float spread = positive_part(a.variance + b.variance);
  const Rectified r = rectify(a.mean - b.mean, spread);
  const float variance = a.variance * (0.5f + r.lean) + b.variance * (0.5f - r.lean) - spread * r.shrink;
  return {larger(a.mean, b.mean) + r.lift, positive_part(variance)};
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
