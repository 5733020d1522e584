// Each op as a grid of independent elements: `job.row(r)(c)` computes and stores one.
// The CPU walks along rows with vectors; CUDA gives each element a thread.
//
// In onnxruntime's blocked layout an NCHW tensor is stored as [N, C / block, H, W, block].
// A block of 1 is the plain layout.
#pragma once

#include "formulas.h"

namespace ap2 {

struct Grid {
  int64_t rows, columns;
};

struct MomentsIn {
  const float *mean, *variance;
  AP2_INLINE Moments operator[](int64_t i) const { return {mean[i], variance[i]}; }
  AP2_INLINE MomentsIn operator+(int64_t i) const { return {mean + i, variance + i}; }
};

struct MomentsOut {
  float *mean, *variance;
  AP2_INLINE MomentsOut operator+(int64_t i) const { return {mean + i, variance + i}; }
  AP2_INLINE void store(int64_t i, Moments x) const {
    mean[i] = x.mean;
    variance[i] = x.variance;
  }
};

struct ReluJob {
  MomentsIn in;
  MomentsOut out;
  float alpha;
  Dropout dropout;
  AP2_INLINE ReluJob row(int64_t) const { return *this; }
  AP2_INLINE void operator()(int64_t i) const { finish(i, rectify(standardise(gap(i)))); }
  AP2_INLINE Moments gap(int64_t i) const { return gap_of(in[i]); }
  AP2_INLINE void finish(int64_t i, Rectified r) const {
    const Moments y = leaky_relu(in[i], alpha, r);
    out.store(i, {y.mean, dropout.variance(y)});
  }
};

struct GeluJob {
  MomentsIn in;
  MomentsOut out;
  AP2_INLINE GeluJob row(int64_t) const { return *this; }
  AP2_INLINE void operator()(int64_t i) const {
    const Standardised gap = standardise(gap_of_gate(in[i]));
    out.store(i, gelu(in[i], gap, rectify(gap)));
  }
};

struct DropoutJob {
  MomentsIn in;
  float* out;
  Dropout dropout;
  AP2_INLINE DropoutJob row(int64_t) const { return *this; }
  AP2_INLINE void operator()(int64_t i) const { out[i] = dropout.variance(in[i]); }
};

struct FirstDropoutJob {
  const float* mean;
  float* out;
  Dropout dropout;
  AP2_INLINE FirstDropoutJob row(int64_t) const { return *this; }
  AP2_INLINE void operator()(int64_t i) const { out[i] = dropout.added(mean[i]); }
};

struct MaxJob {
  MomentsIn a, b;
  MomentsOut out;
  AP2_INLINE MaxJob row(int64_t) const { return *this; }
  AP2_INLINE void operator()(int64_t i) const { out.store(i, maximum(a[i], b[i])); }
  AP2_INLINE Moments gap(int64_t i) const { return gap_of(a[i], b[i]); }
  AP2_INLINE void finish(int64_t i, Rectified r) const { out.store(i, maximum(a[i], b[i], r)); }
};

// A row is one line of the output.
struct MaxPoolJob {
  MomentsIn in;
  MomentsOut out;
  int64_t height, width, block;  // of the input

  struct Row {
    MomentsIn top, bottom;
    MomentsOut out;
    int64_t block;
    AP2_INLINE void operator()(int64_t i) const {
      const int64_t left = 2 * i - i % block, right = left + block;
      out.store(i, maximum(maximum(top[left], bottom[left]), maximum(top[right], bottom[right])));
    }
  };

  AP2_INLINE Row row(int64_t r) const {
    const int64_t plane = r / (height / 2), y = r % (height / 2), line = width * block;
    const MomentsIn top = in + (plane * height + 2 * y) * line;
    return {top, top + line, out + r * (width / 2) * block, block};
  }
};

// A row is one sample, or in the blocked layout one block of its channels. An element's counter is its
// place in the plain layout, so both layouts draw the same mask.
struct SampleDropoutJob {
  const float* in;
  const int64_t* keys;
  float* out;
  int64_t site, rows_per_key, columns;
  int log2_block;
  float threshold, scale;

  struct Row {
    const float* in;
    float* out;
    Stream stream;
    uint32_t first, pixels, log2_block;
    float threshold, scale;
    AP2_INLINE void operator()(int64_t i) const {
      const uint32_t pixel = uint32_t(i) >> log2_block, channel = uint32_t(i) - (pixel << log2_block);
      const float kept = in[i] * scale;
      out[i] = stream.draw(first + channel * pixels + pixel) < threshold ? 0 : kept;
    }
  };

  AP2_INLINE Row row(int64_t r) const {
    const uint32_t first = uint32_t(r % rows_per_key * columns), pixels = uint32_t(columns >> log2_block);
    const Stream stream(keys[r / rows_per_key], site);
    return {in + r * columns, out + r * columns,    stream,    first,
            pixels,           uint32_t(log2_block), threshold, scale};
  }
};

// A row is one sample.
struct SampleNormalJob {
  const int64_t* keys;
  float* out;
  int64_t site, columns;

  struct Row {
    float* out;
    Stream stream;
    AP2_INLINE void operator()(int64_t i) const { out[i] = stream.normal(uint32_t(i)); }
  };

  AP2_INLINE Row row(int64_t r) const { return {out + r * columns, Stream(keys[r], site)}; }
};

}  // namespace ap2
