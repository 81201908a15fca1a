// The matmul of a few rows with a large matrix, which is limited by memory bandwidth.
//
// It reads the matrix once, in place and in its own dtype, without packing it.
#pragma once

#include "core/product.h"

namespace seqkit {
namespace thin {

// The maximum rows in a tile, the maximum rows in one pass over the matrix, and the size of the
// buffer for their sums.
inline constexpr Index kTile = 4, kRows = 32, kBufferFloats = kRows * 576;

// Calls use(height), with `height` as a compile-time constant.
template <int kMost, class Use>
inline void WithHeight(Index height, Use use) {
  if constexpr (kMost > 1) {
    if (height < kMost) return WithHeight<kMost - 1>(height, use);
  }
  use(std::integral_constant<int, kMost>());
}

// Adds `left @ right` to `rows` rows of sums, in tiles of kHeight, for the kDepth rows of `right`
// that start at `first`. It streams those rows in parallel, and prefetches the next ones.
template <int kHeight, int kDepth, class Real>
[[gnu::always_inline]] inline void AddRows(Matrix<float> left, Matrix<const Real> right,
                                           Matrix<float> sums, Index rows, Index first) {
  const Index padded = kHeight < kTile ? kHeight : RoundUp(rows, kTile);
  float x[kHeight < kTile ? kHeight : kRows][kDepth];
  for (Index r = 0; r < padded; ++r) {
    std::memcpy(x[r], left.data + std::min(r, rows - 1) * left.stride + first, sizeof x[r]);
  }
  const Index ahead = first + 2 * kDepth <= left.width ? kDepth * right.stride : 0;
  const auto add = [&](Index column, auto width, auto load) {
    constexpr int kWidth = width;
    const Real* from = right.data + first * right.stride + column;
    Unrolled<kDepth>([&](int k) {
      Unrolled<DivideUp(kWidth * kLanes * sizeof(Real), kLine)>([&](int line) {
        __builtin_prefetch(from + ahead + k * right.stride + line * kLine / sizeof(Real), 0, 2);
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
        Unrolled<kWidth>([&](int v) { weights[v] = load(from + k * right.stride + v * kLanes); });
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
template <int kHeight, class Real>
[[gnu::noinline, gnu::flatten]] void AddSlice(Matrix<float> left, Matrix<const Real> right,
                                              Matrix<float> sums, Index rows, Range k) {
  constexpr int kDepth = kHeight < kTile ? 4 : 8;
  for (; k.size() >= kDepth; k.begin += kDepth) {
    AddRows<kHeight, kDepth>(left, right, sums, rows, k.begin);
  }
  for (; k.size(); ++k.begin) AddRows<kHeight, 1>(left, right, sums, rows, k.begin);
}

// The dot products of kHeight rows of `left` with four rows of `right`, which may repeat.
template <int kHeight, class Real>
[[gnu::noinline]] void Dots(Matrix<float> left, const Row<const Real> (&right)[4], Index ahead,
                            Quad* out) {
  Vec sums[kHeight][4] = {};
  ForVectors({0, left.width}, [&](auto k) __attribute__((always_inline)) {
    Unrolled<4>([&](int c) {
      __builtin_prefetch(right[c].data + k + ahead, 0, 2);
      const Vec weights = right[c][k];
      Unrolled<kHeight>([&](int r) {
        const Row<float> row{left.data + r * left.stride, left.width};
        sums[r][c] = MultiplyAdd(row[k], weights, sums[r][c]);
      });
    });
  });
  Unrolled<kHeight>([&](int r) { out[r] = Sums(sums[r]); });
}

}  // namespace thin

// Stores the given rows and columns of `left @ right` in `out`. Bitwise equal to Multiply.
template <class Real>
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
        thin::AddSlice<height>(left.From(row), right.Columns(part.begin, part.size()), sums, count,
                               k);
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
  for (Index first = columns.begin; first < columns.end; first += 4) {
    const Index count = std::min<Index>(4, columns.end - first);
    const Index ahead = first + 8 <= columns.end ? 4 * right.stride : 0;
    Row<const Real> four[4];
    for (Index c = 0; c < 4; ++c) four[c] = right[first + std::min(c, count - 1)];
    for (Index row = rows.begin; row < rows.end; row += kMost) {
      Quad sums[kMost];
      const Index height = std::min<Index>(kMost, rows.end - row);
      thin::WithHeight<kMost>(height,
                              [&](auto h) { thin::Dots<h>(left.From(row), four, ahead, sums); });
      for (Index r = 0; r < height; ++r) {
        for (Index c = 0; c < count; ++c) out[row + r].data[first + c] = sums[r][c];
      }
    }
  }
}

}  // namespace seqkit
