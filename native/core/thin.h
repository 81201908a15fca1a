// The product of a few rows with a large matrix, whose cost is that of reading the matrix.
//
// So it reads that once, where it lies, and in its own dtype.
#pragma once

#include "core/product.h"

namespace seqkit {
namespace thin {

// Up to so many rows go along the matrix in the order of memory. More are worth copying it for, a
// block at a time, into panels.
inline constexpr Index kRows = std::min(kTileRows, 4), kBlock = 64;
inline constexpr Index kRoom = tiles::kDepth * kBlock;  // In floats, for sums or for panels.

// Calls use(height) with that number as a constant.
template <int kMost, class Use>
inline void WithHeight(Index height, Use use) {
  if constexpr (kMost > 1) {
    if (height < kMost) return WithHeight<kMost - 1>(height, use);
  }
  use(std::integral_constant<int, kMost>());
}

// Adds `left @ right` to kHeight rows of sums, for kDepth rows of `right`, which it reads side by
// side. `ahead` leads from each place there to one that it fetches for later.
template <int kHeight, int kDepth, class Real>
[[gnu::always_inline]] inline void AddRows(Matrix<float> left, Matrix<const Real> right,
                                           Matrix<float> sums, Index ahead) {
  float x[kHeight][kDepth];
  Unrolled<kHeight>([&](int r) { std::memcpy(x[r], left.data + r * left.stride, sizeof x[r]); });
  const auto add = [&](Index column, auto width, auto load) {
    constexpr int kWidth = width;
    const auto at = [&](int i) {
      return sums.data + i / kWidth * sums.stride + column + i % kWidth * kLanes;
    };
    Vec own[kHeight * kWidth];
    Unrolled<kHeight * kWidth>([&](int i) { own[i] = Load(at(i)); });
    Unrolled<kDepth>([&](int k) {
      const Real* from = right.data + k * right.stride + column;
      Vec weights[kWidth];
      Unrolled<kWidth>([&](int v) {
        if (v * kLanes * sizeof(Real) % kLine == 0) __builtin_prefetch(from + ahead + v * kLanes);
        weights[v] = load(from + v * kLanes);
      });
      Unrolled<kHeight * kWidth>([&](int i) {
        own[i] = MultiplyAdd(Splat(x[i / kWidth][k]), weights[i % kWidth], own[i]);
      });
    });
    Unrolled<kHeight * kWidth>([&](int i) { Store(at(i), own[i]); });
  };
  constexpr int kWidest = kTileSums / kHeight >= 4 ? 4 : 2;
  Index column = 0;
  for (; column + kWidest * kLanes <= right.width; column += kWidest * kLanes) {
    add(column, std::integral_constant<int, kWidest>(), [](const Real* at) { return Load(at); });
  }
  for (; column < right.width; column += kLanes) {
    add(column, std::integral_constant<int, 1>(),
        [&](const Real* at) { return Row<const Real>{at, right.width - column}[Index{0}]; });
  }
}

// The same for the rows `k`.
template <int kHeight, class Real>
[[gnu::noinline, gnu::flatten]] void AddBand(Matrix<float> left, Matrix<const Real> right,
                                             Matrix<float> sums, Range k) {
  constexpr int kDepth = kHeight > 2 ? 4 : 2;
  for (; k.size() >= kDepth; k.begin += kDepth) {
    const Index ahead = k.begin + 2 * kDepth <= left.width ? kDepth * right.stride : 0;
    AddRows<kHeight, kDepth>(left.Columns(k.begin, kDepth), right.From(k.begin), sums, ahead);
  }
  for (; k.size(); ++k.begin) {
    AddRows<kHeight, 1>(left.Columns(k.begin, 1), right.From(k.begin), sums, 0);
  }
}

template <class Real>
[[gnu::noinline]] void Stream(Matrix<float> left, Matrix<const Real> right, Matrix<float> out,
                              Range rows, Range columns, Range k, float* room) {
  const Index stride = ((kRoom / kPanel / rows.size() - 1) | 1) * kPanel;
  const Index parts = DivideUp(columns.size(), stride - 3 * kPanel);
  for (Index part = 0; part < parts; ++part) {
    const Range own = columns.Part(part, parts, 2 * kPanel);
    const Matrix<float> sums{room, RoundUp(own.size(), kPanel), stride};
    for (Index r = 0; r < rows.size(); ++r) sums[r].Clear();
    WithHeight<kRows>(rows.size(), [&](auto height) {
      AddBand<height>(left.From(rows.begin), right.Columns(own.begin, own.size()), sums, k);
    });
    for (Index r = 0; r < rows.size(); ++r) {
      const Row<float> to = out.Columns(own.begin, own.size())[rows.begin + r];
      k.begin ? to.Add(sums[r]) : to.Copy(sums[r]);
    }
  }
}

template <class Real>
[[gnu::noinline]] void ByBlocks(Matrix<float> left, Matrix<const Real> right, Matrix<float> out,
                                Range rows, Range columns, Range k, float* room) {
  const Panels<float> panels{room, k.size(), (k.size() | 1) * kPanel};
  for (Index first = columns.begin; first < columns.end; first += kBlock) {
    const Index width = std::min(kBlock, columns.end - first);
    const Matrix<const Real> block = right.From(k.begin).Columns(first, width);
    panels.Fill({0, k.size()}, {0, width}, [&](Index i) { return block[i]; });
    PrefetchQueue prefetches;
    const Range next = Range{first + kBlock, first + 2 * kBlock}.Below(columns.end);
    for (Index i = k.begin; i < k.end; ++i) {
      next.size() ? prefetches.Add(right[i], next)
                  : prefetches.Add(right[i + k.size() < left.width ? i + k.size() : -1],
                                   columns.Below(columns.begin + kBlock));
    }
    Multiply<float>(left.Columns(k.begin, k.size()), panels, out.Columns(first, width), rows,
                    {0, width}, &prefetches, k.begin > 0);
  }
}

// Sums kHeight rows of `left` with each of four of `right`, which may be the same.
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

// Sets those rows and columns of `out` to the same of `left @ right`, with the bits of Multiply.
template <class Real>
[[gnu::noinline]] void MultiplyThin(Matrix<float> left, Matrix<const Real> right, Matrix<float> out,
                                    Range rows, Range columns) {
  alignas(kLine) float room[thin::kRoom + thin::kBlock];
  const Index slices = rows.size() ? DivideUp(left.width, tiles::kDepth) : 0;
  for (Index slice = 0; slice < slices; ++slice) {
    const Range k = Range{0, left.width}.Part(slice, slices);
    (rows.size() <= thin::kRows ? thin::Stream<Real> : thin::ByBlocks<Real>)(left, right, out, rows, columns, k, room);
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
      thin::WithHeight<kMost>(height, [&](auto h) { thin::Dots<h>(left.From(row), four, ahead, sums); });
      for (Index r = 0; r < height; ++r) {
        for (Index c = 0; c < count; ++c) out[row + r].data[first + c] = sums[r][c];
      }
    }
  }
}

}  // namespace seqkit
