// An op that only a graph lowered for the CPU has (ap2serve/backend/winograd.py): a 3x3 convolution of
// variances, with a stride and a padding of 1. Winograd's F(4x4, 3x3) takes a quarter of the multiplications.
#pragma once

#include <algorithm>

#include "ops.h"

namespace ap2 {

constexpr int patch = 6, kept = 4, terms = patch * patch;  // a tile reads 6x6 pixels, and gives 4x4

// The channels of one pixel, in one block. It may lie at any float's address.
template <int block>
struct Pixel {
  typedef float Type __attribute__((vector_size(4 * block), aligned(4), may_alias));
};

// A part is `block` tiles in a row, of one image or of several. A tile's sums do not depend on the others.
struct WinogradJob {
  const float* in;
  const float* weights;  // [outputs / block, terms, inputs, block]
  float* out;
  int64_t images, inputs, outputs, height, width, block;

  AP2_INLINE int64_t across() const { return (width + kept - 1) / kept; }
  AP2_INLINE int64_t down() const { return (height + kept - 1) / kept; }
  AP2_INLINE int64_t tiles() const { return images * down() * across(); }
};

// One more pixel between terms, or all of a tile's would share a set of the cache.
AP2_INLINE int64_t term_stride(int64_t planes, int64_t block) { return planes * block + 1; }

// The tiles' terms for every input, and for one block of outputs.
inline int64_t scratch_size(const WinogradJob& job) {
  return terms * job.block * (term_stride(job.inputs / job.block, job.block) + term_stride(1, job.block));
}

template <class P>
AP2_INLINE void to_terms(const P* d, int64_t from, P* t, int64_t to) {
  const P d0 = d[0], d1 = d[from], d2 = d[2 * from], d3 = d[3 * from], d4 = d[4 * from], d5 = d[5 * from];
  const P even = d4 - 4 * d2, odd = d3 - 4 * d1, wide_even = d4 - d2, wide_odd = d3 - d1;
  t[0] = 4 * d0 - 5 * d2 + d4, t[5 * to] = 4 * d1 - 5 * d3 + d5;
  t[to] = even + odd, t[2 * to] = even - odd;
  t[3 * to] = wide_even + 2 * wide_odd, t[4 * to] = wide_even - 2 * wide_odd;
}

template <class P>
AP2_INLINE void from_terms(const P* t, int64_t from, P* y, int64_t to) {
  const P even = t[from] + t[2 * from], odd = t[from] - t[2 * from];
  const P wide_even = t[3 * from] + t[4 * from], wide_odd = t[3 * from] - t[4 * from];
  y[0] = t[0] + even + wide_even, y[to] = odd + 2 * wide_odd;
  y[2 * to] = even + 4 * wide_even, y[3 * to] = odd + 8 * wide_odd + t[5 * from];
}

struct Tile {
  int64_t image, top, left;
};

template <int block>
AP2_INLINE void read_tile(const WinogradJob& job, Tile tile, int64_t plane, float* to, int64_t stride) {
  using P = typename Pixel<block>::Type;
  const P* in = reinterpret_cast<const P*>(job.in) + plane * job.height * job.width;
  P pixels[patch], half[patch][patch];
  for (int y = 0; y < patch; ++y) {
    const int64_t row = tile.top + y - 1;
#pragma GCC unroll 6
    for (int x = 0; x < patch; ++x) {
      const int64_t column = tile.left + x - 1;
      const bool inside = row >= 0 && row < job.height && column >= 0 && column < job.width;
      pixels[x] = P{};
      if (inside) pixels[x] = in[row * job.width + column];
    }
    to_terms(pixels, 1, half[y], 1);
  }
  for (int x = 0; x < patch; ++x)
    to_terms(&half[0][x], patch, reinterpret_cast<P*>(to) + x * stride, patch * stride);
}

// Rounding can take a variance below zero. Unlike a floor, the magnitude keeps the NaN of an overflow.
template <int block>
AP2_INLINE void write_tile(const WinogradJob& job, Tile tile, int64_t plane, const float* from,
                           int64_t stride) {
  using P = typename Pixel<block>::Type;
  P half[kept][patch], pixels[kept];
  for (int x = 0; x < patch; ++x)
    from_terms(reinterpret_cast<const P*>(from) + x * stride, patch * stride, &half[0][x], patch);
  for (int y = 0; y < kept && tile.top + y < job.height; ++y) {
    from_terms(half[y], 1, pixels, 1);
    float* out = job.out + ((plane * job.height + tile.top + y) * job.width + tile.left) * block;
#pragma GCC unroll 4
    for (int x = 0; x < kept; ++x) {
      if (tile.left + x >= job.width) break;
#pragma omp simd
      for (int c = 0; c < block; ++c)
        out[x * block + c] = fabsf(reinterpret_cast<const float*>(pixels + x)[c]);
    }
  }
}

// One term of every tile, for one block of outputs. `in` is [planes, tiles, block].
template <int block>
AP2_INLINE void mix_term(const float* in, const float* weights, int64_t planes, float* out) {
  using P = typename Pixel<block>::Type;
  P sums[block] = {};
  for (int64_t plane = 0; plane < planes; ++plane, in += block * block) {
#pragma GCC unroll 2
    for (int c = 0; c < block; ++c, weights += block) {
      const P weight = *reinterpret_cast<const P*>(weights);
#pragma GCC unroll 16
      for (int tile = 0; tile < block; ++tile) sums[tile] += weight * in[tile * block + c];
    }
  }
#pragma GCC unroll 16
  for (int tile = 0; tile < block; ++tile) reinterpret_cast<P*>(out)[tile] = sums[tile];
}

template <int block>
AP2_INLINE void convolve_tiles(const WinogradJob job, int64_t part, float* scratch) {
  const int64_t planes = job.inputs / block, out_planes = job.outputs / block;
  const int64_t stride = term_stride(planes, block), mixed_stride = term_stride(1, block);
  float* mixed = scratch + terms * stride * block;
  Tile tiles[block];
  for (int t = 0; t < block; ++t) {  // the last part repeats its last tile
    const int64_t index = std::min(part * block + t, job.tiles() - 1), row = index / job.across();
    tiles[t] = {row / job.down(), row % job.down() * kept, index % job.across() * kept};
  }
  for (int64_t plane = 0; plane < planes; ++plane) {
    for (int t = 0; t < block; ++t)
      read_tile<block>(job, tiles[t], tiles[t].image * planes + plane, scratch + (plane * block + t) * block,
                       stride);
  }
  for (int64_t plane = 0; plane < out_planes; ++plane) {
    for (int term = 0; term < terms; ++term) {
      const float* weights = job.weights + (plane * terms + term) * job.inputs * block;
      mix_term<block>(scratch + term * stride * block, weights, planes, mixed + term * mixed_stride * block);
    }
    for (int t = 0; t < block; ++t)
      write_tile<block>(job, tiles[t], tiles[t].image * out_planes + plane, mixed + t * block, mixed_stride);
  }
}

AP2_INLINE void work_through(const WinogradJob& job, int64_t part, float* scratch) {
  job.block == 8 ? convolve_tiles<8>(job, part, scratch) : convolve_tiles<16>(job, part, scratch);
}

struct VarianceConvOp {
  static constexpr const char* name = "VarianceConv";
  static constexpr ort::ElementType inputs[] = {float32, float32};
  static constexpr size_t outputs = 1, in_place = 0;
  int64_t block;
  explicit VarianceConvOp(Attributes given) : block(given.block()) {
    require(block == 8 || block == 16, "block must be 8 or 16");
  }

  template <class Backend>
  void compute(const Call& call, const Backend& run) const {
    const Shape &shape = call.shape, given = call.shape_of(1);
    require(shape.size() == 4 && shape[1] % block == 0 && !given.empty(),
            "the inputs must be NCHW, in whole blocks");
    const int64_t channels = given[0] * block;
    const WinogradJob job{call.input(0, shape),
                          call.input(1, {given[0], terms, shape[1], block}),
                          call.output(0, {shape[0], channels, shape[2], shape[3]}),
                          shape[0],
                          shape[1],
                          channels,
                          shape[2],
                          shape[3],
                          block};
    run.each_part(call, (job.tiles() + block - 1) / block, job);
  }
};

}  // namespace ap2
