// The blocked matmul, where nearly all of the time goes.
//
// Each element is summed in the same order however the matmul is split into tasks and tiles. The
// result is therefore bitwise independent of the number of threads and of the other rows.
#pragma once

#include <utility>

#include "core/panels.h"

namespace seqkit {

// Cache lines that will soon be needed. A matmul prefetches them a few at a time as it runs, which
// hides the memory latency behind arithmetic.
class PrefetchQueue {
 public:
  template <class T>
  [[gnu::noinline]] void Add(Row<T> row, Range columns) {
    if (!row.data) return;
    const char* line = reinterpret_cast<const char*>(row.data + columns.begin);
    const Index count = std::min(DivideUp(columns.size() * sizeof(T), kLine), kMost - count_);
    const char** to = lines_ + count_;
    count_ += count;
    for (Index i = 0; i < count; ++i) to[i] = line + i * kLine;
  }

  template <class T>
  void Add(Row<T> row) {
    Add(row, {0, row.width});
  }

  template <class T>
  void Add(Planes<T> planes, Index count, Range columns) {
    if (columns.size() == planes.stride) return Add(Row<T>{planes.data, count * planes.stride});
    for (Index i = 0; planes.data && i < count; ++i) Add(planes[i], columns);
  }

  // Dequeues up to `most` lines.
  std::pair<const char* const*, const char* const*> Take(Index most) {
    const Index first = taken_;
    taken_ = std::min(count_, first + most);
    return {lines_ + first, lines_ + taken_};
  }

 private:
  static constexpr Index kMost = 4096;  // More would evict data that is still in use.
  const char* lines_[kMost];
  Index count_ = 0, taken_ = 0;
};

namespace tiles {

inline constexpr int kPerPanel = kPanel / kLanes;
inline constexpr Index kDepth = 256;  // In words. A panel of this depth stays in the L1 cache.
inline constexpr Index kRows = 96;    // This many rows of the left factor stay in the L2 cache.

// The number of panels that fit in registers, for a tile with this many rows.
constexpr int PanelsFor(Index rows) {
  const Index most = kTileSums / (rows * kPerPanel);
  return most >= 4 ? 4 : most >= 2 ? 2 : 1;
}

struct Tile {
  Left left;
  const float* right;
  Index panel_stride, word_stride, words;
  float* out;
  Index out_stride;
  bool add;
  Index ahead;  // The offset from `right` to a later tile's panel, which this tile prefetches.
  std::pair<const char* const*, const char* const*> prefetches;
};

template <class Factor, int kHeight, int kPanels>
[[gnu::noinline]] void Run(const Tile& tile) {
  using Word = std::conditional_t<kPerWord<Factor> == 1, float, std::uint32_t>;
  using Vector = std::conditional_t<kPerWord<Factor> == 1, Vec, Words>;
  constexpr int kWidth = kPanels * kPerPanel;
  Vec sums[kHeight][kWidth] = {};
  const float *left = tile.left.words, *right = tile.right;

  const auto add_word = [&]() __attribute__((always_inline)) {
    if (kHeight > 2) __builtin_prefetch(right + tile.ahead, 0, 2);
    // The shorter side of the tile stays in registers, while the other is streamed.
#pragma GCC unroll 24
    for (int i = 0; i < kHeight * kWidth; ++i) {
      const int r = kHeight < kWidth ? i % kHeight : i / kWidth;
      const int v = kHeight < kWidth ? i / kHeight : i % kWidth;
      const float* from = right + v / kPerPanel * tile.panel_stride + v % kPerPanel * kLanes;
      const Vector a = Read<Word>(left + r * tile.left.row_stride) - Vector{};
      sums[r][v] = MultiplyAdd(a, Read<Vector>(from), sums[r][v]);
    }
    left += tile.left.word_stride, right += tile.word_stride;
  };
  Index words = tile.words;
  for (auto [line, end] = tile.prefetches; line < end; ++line, words -= 2) {
    __builtin_prefetch(*line, 0, 2);
    add_word(), add_word();
  }
#pragma GCC unroll 2
  for (; words > 0; --words) add_word();

  float* out = tile.out;
  const Index stride = tile.out_stride;
  const bool add = tile.add;
#pragma GCC unroll 12
  for (int r = 0; r < kHeight; ++r, out += stride) {
#pragma GCC unroll 16
    for (int v = 0; v < kWidth; ++v) {
      Store(out + v * kLanes, add ? sums[r][v] + Load(out + v * kLanes) : sums[r][v]);
    }
  }
}

// Calls the instantiation of Run for this tile size.
template <class Factor, int kHeight = kTileRows>
inline void Dispatch(Index height, int panels, const Tile& tile) {
  if constexpr (kHeight > 1) {
    if (height < kHeight) return Dispatch<Factor, kHeight - 1>(height, panels, tile);
  }
  if (panels == 4) return Run<Factor, kHeight, PanelsFor(kHeight)>(tile);
  if (panels == 2) return Run<Factor, kHeight, std::min(PanelsFor(kHeight), 2)>(tile);
  Run<Factor, kHeight, 1>(tile);
}

// Handles a tile that extends past the result's last column, through a temporary buffer.
template <class Factor>
[[gnu::noinline]] void DispatchAtEdge(Index height, int panels, Index width, Tile tile) {
  alignas(kLine) float whole[kTileRows][4 * kPanel];
  const Matrix<float> out{tile.out, width, tile.out_stride}, copy{whole[0], 4 * kPanel};
  for (Index r = 0; tile.add && r < height; ++r) copy[r].Copy(out[r]);
  tile.out = copy.data, tile.out_stride = copy.stride;
  Dispatch<Factor>(height, panels, tile);
  for (Index r = 0; r < height; ++r) out[r].Copy(copy[r]);
}

// Covers some rows and columns with tiles, for one slice `k` of the depth.
template <class Factor>
void Cover(Left left, Panels<Factor> right, Matrix<float> out, Range rows, Range columns, Range k,
           bool add, PrefetchQueue* prefetches) {
  const Index count = DivideUp(rows.size(), kTileRows);
  const Index low = rows.size() / count, taller = rows.size() % count;
  const int widest = PanelsFor(low + (taller > 0));
  Tile tile{left,     nullptr, right.panel_stride, right.word_stride,
            k.size(), nullptr, out.stride,         add,
            0,        {}};
  for (Index column = columns.begin; column < columns.end;) {
    int panels = widest;
    while (column + (panels - 1) * kPanel >= columns.end) panels /= 2;
    const Index width = std::min(panels * kPanel, out.width - column);
    tile.right = right.FromColumn(column).words + k.begin * right.word_stride;
    for (Index i = 0, row = rows.begin; i < count; ++i) {
      const Index height = low + (i < taller), next = panels + (i & (panels - 1));
      tile.left.words = left.words + row * left.row_stride + k.begin * left.word_stride;
      tile.out = out[row].data + column;
      tile.ahead = column + next * kPanel < columns.end ? next * right.panel_stride : 0;
      if (prefetches) tile.prefetches = prefetches->Take(k.size() / 2);
      for (Index r = 0; add && r < height; ++r) {
        for (int p = 0; p < panels; ++p)
          __builtin_prefetch(tile.out + r * out.stride + p * kPanel, 1);
      }
      if (width % kPanel) {
        DispatchAtEdge<Factor>(height, panels, width, tile);
      } else {
        Dispatch<Factor>(height, panels, tile);
      }
      row += height;
    }
    column += panels * kPanel;
  }
}

}  // namespace tiles

// Computes the given rows and columns of `left @ right`, and stores them in `out` or adds them to
// it. `columns` must begin at a panel boundary.
template <class Factor>
[[gnu::noinline]] void Multiply(Left left, Panels<Factor> right, Matrix<float> out, Range rows,
                                Range columns, PrefetchQueue* prefetches = nullptr,
                                bool add = false) {
  const Range words{0, DivideUp(right.depth, kPerWord<Factor>)};
  const Index blocks = DivideUp(rows.size(), tiles::kRows),
              slices = DivideUp(words.end, tiles::kDepth);
  for (Index block = 0; block < blocks; ++block) {
    for (Index slice = 0; slice < slices; ++slice) {
      tiles::Cover(left, right, out, rows.Part(block, blocks, kTileRows), columns.Below(out.width),
                   words.Part(slice, slices), add || slice > 0, prefetches);
    }
  }
}

}  // namespace seqkit
