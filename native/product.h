// The matrix product, which is nearly all of the work.
//
// Each result is summed in the same order however the product is cut into tasks and tiles. That is
// why the bits depend neither on the number of threads nor on a sequence's neighbours.
#pragma once

#include <type_traits>

#include "matrix.h"

namespace seqkit {

// Factors are floats, or bfloat16s where the CPU multiplies those. Either way they are read in
// words of 32 bits, which for bfloat16 hold two neighbours along the depth of the product.
template <class Real>
using FactorFor = std::conditional_t<kHasBfloatProducts, Real, float>;

template <class Factor>
inline constexpr Index kPerWord = 4 / sizeof(Factor);

// The right factor, [depth, columns], stored panel by panel so that a tile reads it in order.
// Strides count words.
template <class Factor>
struct Panels {
  float* words = nullptr;
  Index depth = 0;
  Index panel_stride = DivideUp(depth, kPerWord<Factor>) * kPanel;
  Index word_stride = kPanel;

  static Panels Take(Arena& arena, Index depth, Index columns) {
    const Index words = DivideUp(depth, kPerWord<Factor>) * RoundUp(columns, kPanel);
    return {arena.Take<float>(words), depth};
  }

  Panels FromColumn(Index column) const {
    return {words + column / kPanel * panel_stride, depth, panel_stride, word_stride};
  }

  // Fills the panels of `columns`, with `read(k, column)` giving a vector of row k.
  template <class Reader>
  void Fill(Range columns, Reader read) const {
    for (Index column = columns.begin; column < RoundUp(columns.end, kPanel); column += kLanes) {
      float* to = FromColumn(column).words + column % kPanel;
      for (Index k = 0; k < depth; k += kPerWord<Factor>, to += kPanel) {
        Vec v = read(k, column);
        if constexpr (kPerWord<Factor> == 2) {
          const Vec next = k + 1 < depth ? read(k + 1, column) : Vec{};
          v = (Vec)(RoundToBfloat(v) >> 16 | RoundToBfloat(next));
        }
        Store(to, v);
      }
    }
  }
};

namespace tiles {

inline constexpr int kPerPanel = kPanel / kLanes;
inline constexpr Index kDepth = 256;  // In words. A panel of that depth stays in the first cache.
inline constexpr Index kRows = 96;    // That many rows of the left factor stay in the second.

// The most panels that a tile of so many rows has registers for.
constexpr int PanelsFor(Index rows) {
  const Index most = kTileSums / (rows * kPerPanel);
  return most >= 4 ? 4 : most >= 2 ? 2 : 1;
}

template <class Factor>
struct Tile {
  const Factor* left;
  Index left_stride;
  const float* right;
  Index panel_stride, word_stride, words;
  float* out;
  Index out_stride;
  bool add;
  // Each tile fetches its share of the panels that come next, `ahead_stride` bytes at a time.
  const char* ahead;
  Index ahead_stride;
};

template <int kHeight, int kPanels, class Factor>
[[gnu::noinline]] void Run(const Tile<Factor>& tile) {
  using Word = std::conditional_t<kPerWord<Factor> == 1, float, std::uint32_t>;
  using Vector = std::conditional_t<kPerWord<Factor> == 1, Vec, Words>;
  constexpr int kWidth = kPanels * kPerPanel;
  Vec sums[kHeight][kWidth] = {};
  const float* right = tile.right;
  const char* ahead = tile.ahead;

#pragma GCC unroll 8
  for (int r = 0; r < kHeight; ++r) {
#pragma GCC unroll 4
    for (int p = 0; p < kPanels; ++p) {
      __builtin_prefetch(tile.out + r * tile.out_stride + p * kPanel, 1);
    }
  }
#pragma GCC unroll 2
  for (Index k = 0; k < tile.words; ++k, right += tile.word_stride, ahead += tile.ahead_stride) {
    const auto a = [&](int r) {
      return Read<Word>(tile.left + r * tile.left_stride + k * kPerWord<Factor>) - Vector{};
    };
    const auto b = [&](int v) {
      return Read<Vector>(right + v / kPerPanel * tile.panel_stride + v % kPerPanel * kLanes);
    };
    if constexpr (kHeight > 2) {
#pragma GCC unroll 4
      for (int p = 0; p < kPanels; ++p) __builtin_prefetch(ahead + 4 * p * tile.panel_stride, 0, 2);
    }
    // Whichever side of the tile is shorter stays in registers, while the other passes through.
#pragma GCC unroll 24
    for (int i = 0; i < kHeight * kWidth; ++i) {
      const int r = kHeight < kWidth ? i % kHeight : i / kWidth;
      const int v = kHeight < kWidth ? i / kHeight : i % kWidth;
      sums[r][v] = MultiplyAdd(a(r), b(v), sums[r][v]);
    }
  }
  float* const out = tile.out;
  const Index stride = tile.out_stride;
  const bool add = tile.add;
#pragma GCC unroll 24
  for (int i = 0; i < kHeight * kWidth; ++i) {
    const int r = i / kWidth, v = i % kWidth;
    float* to = out + r * stride + v * kLanes;
    Store(to, add ? sums[r][v] + Load(to) : sums[r][v]);
  }
}

// Picks the Run that was compiled for this size.
template <int kHeight = kTileRows, class Factor>
inline void Dispatch(Index height, int panels, const Tile<Factor>& tile) {
  if constexpr (kHeight > 1) {
    if (height < kHeight) return Dispatch<kHeight - 1>(height, panels, tile);
  }
  if (panels == 4) return Run<kHeight, PanelsFor(kHeight)>(tile);
  if (panels == 2) return Run<kHeight, std::min(PanelsFor(kHeight), 2)>(tile);
  Run<kHeight, 1>(tile);
}

// For a tile that hangs over the result's last column.
template <class Factor>
[[gnu::noinline]] void DispatchAtEdge(Index height, int panels, Index width, Tile<Factor> tile) {
  alignas(64) float whole[kTileRows][4 * kPanel];
  const Matrix<float> out{tile.out, width, tile.out_stride}, copy{whole[0], 4 * kPanel};
  for (Index r = 0; tile.add && r < height; ++r) copy[r].Copy(out[r]);
  tile.out = copy.data, tile.out_stride = copy.stride;
  Dispatch(height, panels, tile);
  for (Index r = 0; r < height; ++r) out[r].Copy(copy[r]);
}

}  // namespace tiles

// Sets those rows and columns of `out` to the same of `left @ right`, or adds them to it.
// The columns must begin at a panel.
template <class Factor>
void Multiply(Matrix<Factor> left, Panels<Factor> right, Matrix<float> out, Range rows,
              Range columns, bool add = false) {
  using namespace tiles;
  const Index words = DivideUp(right.depth, kPerWord<Factor>);
  const Index blocks = DivideUp(rows.size(), kRows), slices = DivideUp(words, kDepth);
  columns = columns.Below(out.width);
  for (Index block = 0; block < blocks; ++block) {
    const Range own = rows.Part(block, blocks, kTileRows);
    const Index count = DivideUp(own.size(), kTileRows);
    const Index low = own.size() / count, taller = own.size() % count;
    const int widest = PanelsFor(low + (taller > 0));
    for (Index slice = 0; slice < slices; ++slice) {
      const Range k = Range{0, words}.Part(slice, slices);
      Tile<Factor> tile{};
      tile.left_stride = left.stride, tile.out_stride = out.stride;
      tile.panel_stride = right.panel_stride, tile.word_stride = right.word_stride;
      tile.words = k.size(), tile.add = add || slice > 0;
      tile.ahead_stride = DivideUp(4 * right.word_stride, count);
      for (Index column = columns.begin; column < columns.end;) {
        int panels = widest;
        while (column + (panels - 1) * kPanel >= columns.end) panels /= 2;
        const Index width = std::min(panels * kPanel, out.width - column);
        tile.right = right.FromColumn(column).words + k.begin * right.word_stride;
        const bool more = column + 2 * panels * kPanel <= RoundUp(columns.end, kPanel);
        tile.ahead = reinterpret_cast<const char*>(tile.right + more * panels * right.panel_stride);
        for (Index i = 0, row = own.begin; i < count; ++i) {
          const Index height = low + (i < taller);
          tile.left = left[row].data + k.begin * kPerWord<Factor>;
          tile.out = out[row].data + column;
          if (width % kPanel) {
            DispatchAtEdge(height, panels, width, tile);
          } else {
            Dispatch(height, panels, tile);
          }
          row += height;
          tile.ahead += 4 * tile.words * tile.word_stride / count;
        }
        column += panels * kPanel;
      }
    }
  }
}

}  // namespace seqkit
