// How the CPU walks a stretch of a job's grid. The compiler vectorises these loops.
#pragma once

#include <algorithm>

#include "jobs.h"

namespace ap2 {

// The row is copied, so that the compiler knows the stores cannot change it.
template <class Row>
AP2_INLINE void walk_row(const Row row, int64_t begin, int64_t end) {
#pragma omp simd
  for (int64_t i = begin; i < end; ++i) row(i);
}

constexpr int64_t tile = 128;

// In one loop, these formulas are a chain too long for the processor to overlap with the next element's.
// The next tile's roots and quotients are worked out beside this tile's polynomials, which use other units.
template <class Row>
AP2_INLINE void walk_in_stages(const Row row, int64_t begin, int64_t end) {
  alignas(64) float deviation[tile], t[tile], lean[tile], lift[tile], shrink[tile];
  const auto prepare = [&](int64_t start, int64_t i) AP2_INLINE_LAMBDA {
    const Standardised gap = standardise(row.gap(start + i));
    deviation[i] = gap.deviation, t[i] = gap.t;
  };
  const auto fit = [&](int64_t i) AP2_INLINE_LAMBDA {
    const Rectified r = rectify({deviation[i], t[i]});
    lean[i] = r.lean, lift[i] = r.lift, shrink[i] = r.shrink;
  };
  int64_t count = std::min(tile, end - begin);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) prepare(begin, i);
  for (int64_t start = begin, next; count > 0; start += count, count = next) {
    next = std::min(tile, end - start - count);
#pragma omp simd
    for (int64_t i = 0; i < next; ++i) fit(i), prepare(start + count, i);
#pragma omp simd
    for (int64_t i = next; i < count; ++i) fit(i);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) row.finish(start + i, {lean[i], lift[i], shrink[i]});
  }
}

AP2_INLINE void walk_row(ReluJob row, int64_t begin, int64_t end) { walk_in_stages(row, begin, end); }
AP2_INLINE void walk_row(MaxJob row, int64_t begin, int64_t end) { walk_in_stages(row, begin, end); }

template <class Job>
AP2_INLINE void walk(const Job& job, int64_t columns, int64_t begin, int64_t end) {
  for (int64_t r = begin / columns; r * columns < end; ++r) {
    walk_row(job.row(r), std::max<int64_t>(begin - r * columns, 0), std::min(end - r * columns, columns));
  }
}

// Pooled rows are short, so windows from many rows are gathered: first their top and bottom halves, with all
// the left columns before all the right ones.
template <int64_t block>
AP2_INLINE void walk_windows(const MaxPoolJob job, int64_t columns, int64_t begin, int64_t end) {
  constexpr int64_t most = 256;
  alignas(64) float means[2][2 * most], variances[2][2 * most];
  int64_t r = begin / columns, column = begin % columns;
  MaxPoolJob::Row row = job.row(r);
  for (int64_t start = begin; start < end; start += most) {
    const int64_t count = std::min(most, end - start);
    for (int64_t i = 0; i < count; i += block, column += block) {
      if (column == columns) row = job.row(++r), column = 0;
      for (int side = 0; side < 2; ++side) {
        const int64_t from = 2 * column + side * block, to = side * count + i;
#pragma omp simd
        for (int64_t c = 0; c < block; ++c) {  // memcpy would move half a vector at a time
          MomentsOut{means[0], variances[0]}.store(to + c, row.top[from + c]);
          MomentsOut{means[1], variances[1]}.store(to + c, row.bottom[from + c]);
        }
      }
    }
    const MomentsIn top{means[0], variances[0]}, bottom{means[1], variances[1]};
    walk_row(MaxJob{top, bottom, {means[0], variances[0]}}, 0, 2 * count);
    walk_row(MaxJob{top, top + count, job.out + start}, 0, count);
  }
}

AP2_INLINE void walk(const MaxPoolJob& job, int64_t columns, int64_t begin, int64_t end) {
  switch (job.block) {
    case 1:
      return walk_windows<1>(job, columns, begin, end);
    case 8:
      return walk_windows<8>(job, columns, begin, end);
    case 16:
      return walk_windows<16>(job, columns, begin, end);
    default:
      return walk<MaxPoolJob>(job, columns, begin, end);  // one element at a time, as under CUDA
  }
}

}  // namespace ap2
