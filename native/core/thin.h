// The product of a few rows with a large matrix, whose cost is that of reading the matrix.
//
// So it reads that once, where it lies, in its own dtype, and in the order of memory.
#pragma once

#include "core/product.h"

namespace seqkit {
namespace thin {

// The rows of the right factor that are read side by side, and the most rows and columns of sums.
inline constexpr Index kDepth = 8, kRows = 3 * kTileRows, kColumns = 1024;

struct Band {
  Matrix<float> left, sums;
  Index depth, ahead;  // The second leads from a place in `right` to one that should be fetched.
  bool add;
};

// Goes along a band of `right`, adding to kHeight rows of sums.
template <int kHeight, class Real>
[[gnu::noinline]] void Run(const Band& band, Matrix<const Real> right) {
  const auto add = [&](Index column, auto width, auto load) __attribute__((always_inline)) {
    constexpr int kWidth = width;
    Vec sums[kHeight * kWidth];
    const auto at = [&](int i) { return band.sums.data + i / kWidth * band.sums.stride + column + i % kWidth * kLanes; };
    Unrolled<kHeight * kWidth>([&](int i) { sums[i] = band.add ? Load(at(i)) : Vec{}; });
    const Real* from = right.data + column;
#pragma GCC unroll 2
    for (Index k = 0; k < band.depth; ++k, from += right.stride) {
      Vec weights[kWidth];
      Unrolled<kWidth>([&](int v) {
        if (v * kLanes * sizeof(Real) % kLine == 0) __builtin_prefetch(from + band.ahead + v * kLanes, 0, 2);
        weights[v] = load(from + v * kLanes);
      });
      Unrolled<kHeight * kWidth>([&](int i) {
        const Vec x = Splat(band.left.data[i / kWidth * band.left.stride + k]);
        sums[i] = MultiplyAdd(x, weights[i % kWidth], sums[i]);
      });
    }
    Unrolled<kHeight * kWidth>([&](int i) { Store(at(i), sums[i]); });
  };
  constexpr int kWidest = std::min(kTileSums / kHeight >= 4 ? 4 : 2, kTileSums / kHeight);
  Index column = 0;
  for (; column + kWidest * kLanes <= right.width; column += kWidest * kLanes) {
    add(column, std::integral_constant<int, kWidest>(), [](const Real* at) { return Load(at); });
  }
  for (; column < right.width; column += kLanes) {
    add(column, std::integral_constant<int, 1>(),
        [&](const Real* at) { return Row<const Real>{at, right.width - column}[Index{0}]; });
  }
}

// Calls use(height) with that number as a constant.
template <int kMost, class Use>
inline void WithHeight(Index height, Use use) {
  if constexpr (kMost > 1) {
    if (height < kMost) return WithHeight<kMost - 1>(height, use);
  }
  use(std::integral_constant<int, kMost>());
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
  alignas(kLine) float room[thin::kRows][thin::kColumns + kPanel];
  const Index slices = DivideUp(left.width, tiles::kDepth);
  const Index blocks = DivideUp(rows.size(), thin::kRows), parts = DivideUp(columns.size(), thin::kColumns);
  for (Index i = 0; i < parts * slices * blocks; ++i) {
    const Range own = columns.Part(i / blocks / slices, parts, 2 * kPanel);
    const Range slice = Range{0, left.width}.Part(i / blocks % slices, slices);
    const Range block = rows.Part(i % blocks, blocks);
    const Matrix<float> sums{room[0], own.size(), thin::kColumns + kPanel};
    const Index count = DivideUp(block.size(), kTileRows);
    for (Index k = slice.begin; k < slice.end; k += thin::kDepth) {
      const Index depth = std::min(thin::kDepth, slice.end - k);
      const Index ahead = k + 2 * thin::kDepth <= left.width ? thin::kDepth * right.stride : 0;
      for (Index tile = 0; tile < count; ++tile) {
        const Range some = block.Part(tile, count);
        const thin::Band band{left.From(some.begin).Columns(k, depth), sums.From(some.begin - block.begin), depth, ahead, k > slice.begin};
        thin::WithHeight<kTileRows>(some.size(), [&](auto height) {
          thin::Run<height>(band, right.From(k).Columns(own.begin, own.size()));
        });
      }
    }
    for (Index r = block.begin; r < block.end; ++r) {
      const Row<float> to = out.Columns(own.begin, own.size())[r];
      slice.begin ? to.Add(sums[r - block.begin]) : to.Copy(sums[r - block.begin]);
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
      thin::WithHeight<kMost>(height, [&](auto h) { thin::Dots<h>(left.From(row), four, ahead, sums); });
      for (Index r = 0; r < height; ++r) {
        for (Index c = 0; c < count; ++c) out[row + r].data[first + c] = sums[r][c];
      }
    }
  }
}

}  // namespace seqkit
