// The forward pass: an online softmax over tiles of keys, as in FlashAttention.
#pragma once

#include "attention/call.h"

namespace seqkit {

class Forward : public Call {
 public:
  Forward(const Shape& shape, Arrays& arrays, Arena& arena)
      : Call(shape, arrays),
        y_(ByQuery(arrays, value_size, kRequired)),
        statistics_(ByQuery(arrays, 2, kOptional)),
        scratch_(ForEachCore<Scratch>(shape, arena)) {
    for (Index id = 0; id < segments; ++id) {
      for (Index i = TilesOf(id) - 1; i >= 0; --i) tiles_.emplace_back(id, i);
    }
  }

  void Run(Worker& worker) const {
    query_ids_.ClearPadding(worker, Matrix<float>{y_.data, heads * value_size});
    worker.ForEach(tiles_.size() * key_heads, [&](Index task) {
      Scratch& tile = scratch_[worker.index()];
      const auto [id, i] = tiles_[task % tiles_.size()];
      Begin(tile, id, task / tiles_.size(), i);
      Attend(tile);
    });
  }

 private:
  struct Scratch : Tile {
    Scratch(const Shape& shape, Arena& arena)
        : Tile(arena, shape.key_size, shape.value_size),
          sums(arena.Take<float>(shape.value_size, kQueries)),
          outputs(arena.Take<float>(kQueries, shape.value_size)) {}

    Matrix<float> sums, outputs;               // The second is the first, transposed.
    float maxima[kQueries], totals[kQueries];  // The largest score, and the weights' sum.
  };

  void Attend(Scratch& tile) const {
    const Index columns = RoundUp(tile.count, kPanel);
    std::fill_n(tile.maxima, columns, std::numeric_limits<float>::lowest());
    std::fill_n(tile.totals, columns, 0);
    for (Index v = 0; v < value_size; ++v) tile.sums.Columns(0, columns)[v].Clear();
    for (Index c = 0; c < tile.count; ++c) y_[tile.rows[c]].Prefetch();

    ForKeys(tile, [&] {
      for (Index i = 0; i < tile.strips(); ++i) {
        const Range strip = tile.Strip(i), key_range = tile.RowsSeenBy(strip);
        if (key_range.size() == 0) continue;
        tile.Score(key_range, strip);
        for (Index c = strip.begin; c < strip.end; c += kPanel) Softmax(tile, key_range, c);
        Multiply(Left::Transposed(tile.values.From(key_range.begin)),
                 InPlace(tile.scores, key_range), tile.sums, {0, value_size}, strip, nullptr, true);
      }
    });

    Transpose(tile.outputs, tile.sums.Columns(0, tile.count), value_size);
    for (Index c = 0; c < tile.count; ++c) {
      const float reciprocal = tile.seen[c].size() ? 1 / tile.totals[c] : 0;
      y_[tile.rows[c]].Copy(tile.outputs[tile.seen[c].size() ? c : -1], reciprocal);
      if (float* saved = statistics_[tile.rows[c]].data)
        saved[0] = tile.maxima[c], saved[1] = reciprocal;
    }
  }

  // Turns a panel of scores into weights, and rescales the sums over earlier keys.
  [[gnu::noinline, gnu::flatten]] void Softmax(Scratch& tile, Range key_range, Index column) const {
    constexpr int kWidth = tiles::kPerPanel;
    const auto for_each = [&](Matrix<float> matrix, Range rows, auto visit) {
      float* row = matrix.data + rows.begin * matrix.stride + column;
#pragma GCC unroll 2
      for (Index k = rows.begin; k < rows.end; ++k, row += matrix.stride) {
        Unrolled<kWidth>([&](int v) { visit(v, row + v * kLanes); });
      }
    };
    float *maxima = tile.maxima + column, *totals = tile.totals + column;
    Vec maximum[kWidth], total[kWidth] = {}, rescale[kWidth];
    Unrolled<kWidth>([&](int v) { maximum[v] = Load(maxima + v * kLanes); });
    for_each(tile.scores, key_range,
             [&](int v, float* at) { maximum[v] = Max(Load(at), maximum[v]); });
    for_each(tile.scores, key_range, [&](int v, float* at) {
      const Vec weight = Exp(Load(at) - maximum[v]);
      Store(at, weight), total[v] += weight;
    });
    Unrolled<kWidth>([&](int v) {
      rescale[v] = Exp(Load(maxima + v * kLanes) - maximum[v]);
      Store(maxima + v * kLanes, maximum[v]);
      Store(totals + v * kLanes, MultiplyAdd(Load(totals + v * kLanes), rescale[v], total[v]));
    });
    for_each(tile.sums, {0, value_size},
             [&](int v, float* at) { Store(at, Load(at) * rescale[v]); });
  }

  const Matrix<float> y_, statistics_;
  mutable std::vector<Scratch> scratch_;
  std::vector<std::pair<Index, Index>> tiles_;
};

}  // namespace seqkit
