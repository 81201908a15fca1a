// The forward pass: a softmax that is brought up to date with each tile of keys.
#pragma once

#include "attention/call.h"

namespace seqkit {

class Forward : public Call {
 public:
  Forward(const Shape& shape, Arrays& arrays, Arena& arena)
      : Call(shape, arrays),
        y_(ByQuery(arrays, value_size, kRequired)),
        record_(ByQuery(arrays, 2, kOptional)),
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
          mixed(arena.Take<float>(shape.value_size, kQueries)),
          outputs(arena.Take<float>(kQueries, shape.value_size)) {}

    Matrix<float> mixed, outputs;            // The second is the first, transposed.
    float tops[kQueries], totals[kQueries];  // The largest score, and the weights' sum.
  };

  void Attend(Scratch& tile) const {
    const Index columns = RoundUp(tile.count, kPanel);
    std::fill_n(tile.tops, columns, std::numeric_limits<float>::lowest());
    std::fill_n(tile.totals, columns, 0);
    for (Index v = 0; v < value_size; ++v) tile.mixed.Columns(0, columns)[v].Clear();
    for (Index c = 0; c < tile.count; ++c) y_[tile.rows[c]].Prefetch();

    ForKeys(tile, [&] {
      for (Index i = 0; i < tile.strips(); ++i) {
        const Range strip = tile.Strip(i), own = tile.MetBy(strip);
        if (own.size() == 0) continue;
        tile.Score(own, strip);
        for (Index c = strip.begin; c < strip.end; c += kPanel) Weigh(tile, own, c);
        Multiply(Left::Transposed(tile.values.From(own.begin)), InPlace(tile.scores, own),
                 tile.mixed, {0, value_size}, strip, nullptr, true);
      }
    });

    Transpose(tile.outputs, tile.mixed.Columns(0, tile.count), value_size);
    for (Index c = 0; c < tile.count; ++c) {
      const float share = tile.seen[c].size() ? 1 / tile.totals[c] : 0;
      y_[tile.rows[c]].Copy(tile.outputs[tile.seen[c].size() ? c : -1], share);
      if (float* kept = record_[tile.rows[c]].data) kept[0] = tile.tops[c], kept[1] = share;
    }
  }

  // Turns a panel of scores into weights, and rescales what earlier keys gave.
  [[gnu::noinline, gnu::flatten]] void Weigh(Scratch& tile, Range own, Index column) const {
    constexpr int kWidth = tiles::kPerPanel;
    const auto for_each = [&](Matrix<float> matrix, Range rows, auto visit) {
      float* row = matrix.data + rows.begin * matrix.stride + column;
#pragma GCC unroll 2
      for (Index k = rows.begin; k < rows.end; ++k, row += matrix.stride) {
        Unrolled<kWidth>([&](int v) { visit(v, row + v * kLanes); });
      }
    };
    float *tops = tile.tops + column, *totals = tile.totals + column;
    Vec top[kWidth], total[kWidth] = {}, fading[kWidth];
    Unrolled<kWidth>([&](int v) { top[v] = Load(tops + v * kLanes); });
    for_each(tile.scores, own, [&](int v, float* at) { top[v] = Max(Load(at), top[v]); });
    for_each(tile.scores, own, [&](int v, float* at) {
      const Vec weight = Exp(Load(at) - top[v]);
      Store(at, weight), total[v] += weight;
    });
    Unrolled<kWidth>([&](int v) {
      fading[v] = Exp(Load(tops + v * kLanes) - top[v]);
      Store(tops + v * kLanes, top[v]);
      Store(totals + v * kLanes, MultiplyAdd(Load(totals + v * kLanes), fading[v], total[v]));
    });
    for_each(tile.mixed, {0, value_size},
             [&](int v, float* at) { Store(at, Load(at) * fading[v]); });
  }

  const Matrix<float> y_, record_;
  mutable std::vector<Scratch> scratch_;
  std::vector<std::pair<Index, Index>> tiles_;
};

}  // namespace seqkit
