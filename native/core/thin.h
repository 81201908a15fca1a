// The matmul of a few rows with a large matrix, which is limited by memory bandwidth.
//
// It reads the matrix once, in place and in its own dtype, without packing it. A core reads memory
// fastest as four sequential streams that lie far apart: on Zen 3, 18 GB/s against 13 for one
// stream, and as little as 6 for four short rows that are adjacent.
#pragma once

#include "core/product.h"

namespace seqkit {
namespace thin {

// The maximum rows in a tile, the maximum rows in one pass over the matrix, and the size of the
// buffer for their sums.
inline constexpr Index kTile = 4, kRows = 32, kBufferFloats = kRows * 576;

// How many bytes ahead a stream prefetches.
inline constexpr std::uintptr_t kLead = 768;

// The address may lie past the end of the array, which a prefetch allows and a pointer does not.
[[gnu::always_inline]] inline void PrefetchAhead(const void* from, std::uintptr_t bytes = kLead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(from) + bytes));
}

// Calls visit(four) with an index from each quarter of the range, until all have been visited. Near
// the end, the last index fills in for those that are missing.
template <class Visit>
[[gnu::always_inline]] inline void ForQuarters(Range range, Visit visit) {
  const Index quarter = DivideUp(range.size(), 4);
  for (Index first = range.begin; first < range.begin + quarter; ++first) {
    Index four[4];
    Unrolled<4>([&](int i) { four[i] = std::min(first + i * quarter, range.end - 1); });
    visit(four);
  }
}

// Calls use(height), with `height` as a compile-time constant.
template <int kMost, class Use>
inline void WithHeight(Index height, Use use) {
  if constexpr (kMost > 1) {
    if (height < kMost) return WithHeight<kMost - 1>(height, use);
  }
  use(std::integral_constant<int, kMost>());
}

// Adds `left @ right` to `rows` rows of sums, in tiles of kHeight, for kDepth rows of `right` from
// `first` on. It streams those rows in parallel, and prefetches the next ones. They are
// consecutive, or with kSpread they take turns among four places that lie `gap` rows apart.
template <int kHeight, int kDepth, bool kSpread, class Real>
[[gnu::always_inline]] inline void AddRows(Matrix<float> left, Matrix<const Real> right,
                                           Matrix<float> sums, Index rows, Index first, Index gap) {
  const auto offset = [&](int k) { return kSpread ? k % 4 * gap + k / 4 : k; };
  const Index padded = kHeight < kTile ? kHeight : RoundUp(rows, kTile);
  float x[kHeight < kTile ? kHeight : kRows][kDepth];
  for (Index r = 0; r < padded; ++r) {
    const float* from = left.data + std::min(r, rows - 1) * left.stride + first;
    if (kSpread) {
      Unrolled<kDepth>([&](int k) { x[r][k] = from[offset(k)]; });
    } else {
      std::memcpy(x[r], from, sizeof x[r]);
    }
  }
  const Index ahead = first + 2 * kDepth <= left.width ? kDepth * right.stride : 0;
  const auto add = [&](Index column, auto width, auto load) {
    constexpr int kWidth = width;
    const Real* from = right.data + first * right.stride + column;
    Unrolled<kDepth>([&](int k) {
      Unrolled<DivideUp(kWidth * kLanes * sizeof(Real), kLine)>([&](int line) {
        const Real* at = from + offset(k) * right.stride;
        if (kSpread) {
          // With several rows of x, a row of `right` takes long enough to fetch the next one.
          PrefetchAhead(at, line * kLine + (kDepth > 4 ? 2 * right.stride * sizeof(Real) : kLead));
        } else {
          __builtin_prefetch(at + ahead + line * kLine / sizeof(Real), 0, 2);
        }
      });
    });
    for (Index row = 0; row < padded; row += kHeight) {
      const auto at = [&](int i) {
        return sums.data + (row + i / kWidth) * sums.stride + column + i % kWidth * kLanes;
      };
      Vec acc[kHeight * kWidth];
      Unrolled<kHeight * kWidth>([&](int i) { acc[i] = Load(at(i)); });
#pragma GCC unroll 8
      for (int k = 0; k < kDepth; ++k) {
        Vec weights[kWidth];
        const Real* in_row = from + offset(k) * right.stride;
        Unrolled<kWidth>([&](int v) { weights[v] = load(in_row + v * kLanes); });
        Unrolled<kHeight * kWidth>([&](int i) {
          acc[i] = MultiplyAdd(Splat(x[row + i / kWidth][k]), weights[i % kWidth], acc[i]);
        });
      }
      Unrolled<kHeight * kWidth>([&](int i) { Store(at(i), acc[i]); });
    }
  };
  constexpr int kWidest = std::min(kTileSums / kHeight, 4);
  Index column = 0;
  for (; column + kWidest * kLanes <= right.width; column += kWidest * kLanes) {
    add(column, std::integral_constant<int, kWidest>(), [](const Real* at) { return Load(at); });
  }
  for (; column < right.width; column += kLanes) {
    add(column, std::integral_constant<int, 1>(),
        [&](const Real* at) { return Row<const Real>{at, right.width - column}[Index{0}]; });
  }
}

// Like AddRows, for any range `k` of the rows of `right`.
template <int kHeight, bool kSpread, class Real>
[[gnu::noinline, gnu::flatten]] void AddSlice(Matrix<float> left, Matrix<const Real> right,
                                              Matrix<float> sums, Index rows, Range k) {
  constexpr int kDepth = kHeight < kTile ? 4 : 8;
  // Both depths must spread the same rows, so that they sum in the same order.
  const Index whole = k.size() - k.size() % (kSpread ? 8 : kDepth), gap = whole / 4;
  for (Index i = 0; i < whole; i += kDepth) {
    AddRows<kHeight, kDepth, kSpread>(left, right, sums, rows, k.begin + (kSpread ? i / 4 : i),
                                      gap);
  }
  for (Index i = k.begin + whole; i < k.end; ++i) {
    AddRows<kHeight, 1, false>(left, right, sums, rows, i, 0);
  }
}

// The dot products of kHeight rows of `left` with four rows of `right`, which may repeat.
template <int kHeight, class Real>
[[gnu::noinline]] void Dots(Matrix<float> left, const Row<const Real> (&right)[4], Quad* out) {
  Vec sums[kHeight][4] = {};
  const auto add = [&](auto k) __attribute__((always_inline)) {
    Unrolled<4>([&](int c) {
      const Vec weights = right[c][k];
      Unrolled<kHeight>([&](int r) {
        const Row<float> row{left.data + r * left.stride, left.width};
        sums[r][c] = MultiplyAdd(row[k], weights, sums[r][c]);
      });
    });
  };
  constexpr Index kPerLine = kLine / sizeof(Real);
  Index k = 0;
  for (; k + kPerLine <= left.width; k += kPerLine) {
    Unrolled<4>([&](int c) { PrefetchAhead(right[c].data + k); });
    Unrolled<kPerLine / kLanes>([&](int v) { add(Whole{k + v * kLanes}); });
  }
  ForVectors({k, left.width}, add);
  Unrolled<kHeight>([&](int r) { out[r] = Sums(sums[r]); });
}

}  // namespace thin

// Stores the given rows and columns of `left @ right` in `out`. That is bitwise equal to Multiply,
// except with kSpread, which sums in another order to read a matrix that is not in cache faster.
template <bool kSpread = false, class Real>
[[gnu::noinline]] void MultiplyThin(Matrix<float> left, Matrix<const Real> right, Matrix<float> out,
                                    Range rows, Range columns) {
  alignas(kLine) float buffer[thin::kBufferFloats];
  for (Index row = rows.begin; row < rows.end; row += thin::kRows) {
    const Index count = std::min(thin::kRows, rows.end - row), padded = RoundUp(count, thin::kTile);
    const Index stride = ((thin::kBufferFloats / kPanel / padded - 1) | 1) * kPanel;
    const Index parts = DivideUp(columns.size(), stride - kPanel);
    const Index slices = DivideUp(left.width, tiles::kDepth);
    for (Index i = 0; i < parts * slices; ++i) {
      const Range part = columns.Part(i / slices, parts, kPanel);
      const Range k = Range{0, left.width}.Part(i % slices, slices);
      const Matrix<float> sums{buffer, RoundUp(part.size(), kPanel), stride};
      for (Index r = 0; r < (count < thin::kTile ? count : padded); ++r) sums[r].Clear();
      thin::WithHeight<thin::kTile>(count, [&](auto height) {
        thin::AddSlice<height, kSpread>(left.From(row), right.Columns(part.begin, part.size()),
                                        sums, count, k);
      });
      for (Index r = 0; r < count; ++r) {
        const Row<float> to = out.Columns(part.begin, part.size())[row + r];
        k.begin ? to.Add(sums[r]) : to.Copy(sums[r]);
      }
    }
  }
}

// The same for `left @ right.T`.
template <class Real>
void MultiplyThinTransposed(Matrix<float> left, Matrix<const Real> right, Matrix<float> out,
                            Range rows, Range columns) {
  constexpr int kMost = kTileSums / 4;
  thin::ForQuarters(columns, [&](const Index(&at)[4]) {
    const Row<const Real> four[4] = {right[at[0]], right[at[1]], right[at[2]], right[at[3]]};
    for (Index row = rows.begin; row < rows.end; row += kMost) {
      Quad sums[kMost];
      const Index height = std::min<Index>(kMost, rows.end - row);
      thin::WithHeight<kMost>(height, [&](auto h) { thin::Dots<h>(left.From(row), four, sums); });
      for (Index r = 0; r < height; ++r) {
        Unrolled<4>([&](int c) { out.data[(row + r) * out.stride + at[c]] = sums[r][c]; });
      }
    }
  });
}

}  // namespace seqkit
