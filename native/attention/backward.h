// The backward pass. It recomputes each tile's weights from the softmax statistics: each query's
// largest score, and the reciprocal of its sum of weights.
#pragma once

#include "attention/call.h"
#include "core/total.h"

namespace seqkit {

class Backward : public Call {
 public:
  Backward(const Shape& shape, Arrays& arrays, Arena& arena)
      : Call(shape, arrays),
        y_(ByQuery(arrays, value_size, kRequired)),
        statistics_(ByQuery(arrays, 2, kRequired)),
        d_y_(ByQuery(arrays, value_size, kOptional)),
        d_scale_(ByQuery(arrays, 1, kOptional)),
        d_queries_(ByQuery(arrays, key_size, kOptional)),
        d_keys_(NextTotals(arrays, arena, key_size)),
        d_values_(NextTotals(arrays, arena, value_size)),
        scratch_(ForEachCore<Scratch>(shape, arena)) {}

  void Run(Worker& worker) const {
    const auto totals = {&d_keys_.cached, &d_keys_.fresh, &d_values_.cached, &d_values_.fresh};
    for (const Total* total : totals) total->Clear(worker);
    query_ids_.ClearPadding(worker, Matrix<float>{d_scale_.data, heads});
    query_ids_.ClearPadding(worker, Matrix<float>{d_queries_.data, heads * key_size});
    query_ids_.ForEach(worker, key_heads * parts(), [&](Index id, Index task) {
      Scratch& tile = scratch_[worker.index()];
      for (Index i = task % parts(); i < TilesOf(id); i += parts()) {
        Begin(tile, id, task / parts(), i);
        PullBack(tile, task % parts());
      }
    });
    for (const Total* total : totals) total->Finish(worker);
  }

 private:
  struct Totals {
    Total cached, fresh;
    Index width;

    Source operator[](Index part) const { return {cached[part].data, fresh[part].data, width}; }
  };

  struct Scratch : Tile {
    Scratch(const Shape& shape, Arena& arena)
        : Tile(arena, shape.key_size, shape.value_size),
          d_y(arena.Take<float>(kQueries, shape.value_size)),
          d_y_transposed(Panels<float>::Take(arena, shape.value_size, kQueries)),
          d_scores(arena.Take<float>(kKeys, kQueries)),
          d_transposed(arena.Take<float>(shape.key_size, kQueries)),
          d_keys(arena.Take<float>(kKeys, shape.key_size)),
          d_values(arena.Take<float>(kKeys, shape.value_size)) {}

    Matrix<float> d_y;
    Panels<float> d_y_transposed;
    Matrix<float> d_scores, d_transposed, d_keys, d_values;
    float maxima[kQueries], reciprocals[kQueries];
    float means[kQueries];  // The weighted mean of the weights' gradients: FlashAttention's delta.
  };

  // All tiles of a sequence add to the same gradients of keys and values. So that they can run in
  // parallel, those gradients have several partial sums: as few as keep every core busy.
  Index parts() const {
    const Index most_tiles = DivideUp(query_time * group_size(), kQueries);
    return std::clamp<Index>(most_tiles, 1, DivideUp(cores, key_heads));
  }

  Totals NextTotals(Arrays& arrays, Arena& arena, Index width) const {
    const auto next = [&](Index rows) {
      return Total(arena, arrays.Next<float>(rows * width, kOptional), rows, width, parts());
    };
    return {next(segments * key_heads * capacity), next(key_slots() * key_heads), width};
  }

  void PullBack(Scratch& tile, Index part) const {
    const Index columns = RoundUp(tile.count, kPanel);
    for (Index c = 0; c < tile.count; ++c) {
      for (const auto& each : {y_, d_y_, statistics_, d_queries_}) each[tile.rows[c]].Prefetch();
    }
    for (Index c = 0; c < columns; ++c) {
      const Index row = c < tile.count ? tile.rows[c] : -1;
      const float* saved = statistics_[row].data;
      tile.d_y[c].Copy(d_y_[row]);
      tile.maxima[c] = saved ? saved[0] : 0, tile.reciprocals[c] = saved ? saved[1] : 0;
      tile.means[c] = Dot(y_[row], tile.d_y[c]);
    }
    tile.d_y_transposed.FillTransposed(tile.d_y, tile.count);
    for (Index k = 0; k < key_size; ++k) tile.d_transposed.Columns(0, columns)[k].Clear();

    ForKeys(tile, [&] { Visit(tile, part); });

    Transpose(tile.queries, tile.d_transposed.Columns(0, tile.count), key_size);
    for (Index c = 0; c < tile.count; ++c) {
      const Index row = tile.rows[c];
      d_queries_[row].Copy(tile.queries[c], *scale_);
      if (d_scale_.data) d_scale_.data[row] = Dot(queries_[row], tile.queries[c]);
    }
  }

  void Visit(const Scratch& tile, Index part) const {
    Range rows_seen[kQueries / kStrip];
    for (Index i = 0; i < tile.strips(); ++i) {
      const Range strip = tile.Strip(i), key_range = rows_seen[i] = tile.RowsSeenBy(strip);
      if (key_range.size() == 0) continue;
      tile.Score(key_range, strip);
      Multiply<float>(tile.values, tile.d_y_transposed, tile.d_scores, key_range, strip);
      Softmax(tile, key_range, strip);
      Multiply(Left::Transposed(tile.keys.From(key_range.begin)), InPlace(tile.d_scores, key_range),
               tile.d_transposed, {0, key_size}, strip, nullptr, true);
    }

    // Keys are taken in runs that the same strips see, and get their gradients from those strips.
    const auto strips_at = [&](Index k) {
      Range strips{tile.strips(), 0};
      for (Index i = 0; i < tile.strips(); ++i) {
        if (rows_seen[i].begin <= k && k < rows_seen[i].end)
          strips = {std::min(strips.begin, i), i + 1};
      }
      return std::pair{strips.begin, strips.end};
    };
    const Index count = tile.loaded.size();
    for (Range key_range{0, 0}; key_range.end < count;) {
      const auto strips = strips_at(key_range.begin = key_range.end);
      while (key_range.end < count && strips_at(key_range.end) == strips) key_range.end += kGrain;
      const Range columns = Range{strips.first * kStrip, strips.second * kStrip}.Below(tile.count);
      if (columns.size() > 0) AddUp(tile, key_range.Below(count), columns, part);
    }
  }

  void AddUp(const Scratch& tile, Range key_range, Range columns, Index part) const {
    const auto add = [&](Matrix<float> left, Matrix<float> right, Matrix<float> sums, Source to) {
      const auto at = [&](Index k) { return At<float>(to, tile, tile.loaded.begin + k); };
      PrefetchQueue prefetches;
      for (Index k = key_range.begin; k < key_range.end; ++k) prefetches.Add(at(k));
      Multiply<float>(left.Columns(columns.begin, columns.size()), InPlace(right, columns), sums,
                      key_range, {0, sums.width}, &prefetches);
      for (Index k = key_range.begin; k < key_range.end; ++k) at(k).Add(sums[k]);
    };
    add(tile.d_scores, tile.queries, tile.d_keys, d_keys_[part]);
    add(tile.scores, tile.d_y, tile.d_values, d_values_[part]);
  }

  // Turns scores into weights, and the weights' gradients into the scores'.
  [[gnu::noinline]] static void Softmax(const Scratch& tile, Range key_range, Range strip) {
    for (Index c = strip.begin; c < strip.end; c += kLanes) {
      const Vec maximum = Load(tile.maxima + c), reciprocal = Load(tile.reciprocals + c);
      const Vec mean = Load(tile.means + c);
      const Index stride = tile.scores.stride;
      float *scores = tile.scores.data + c, *d_scores = tile.d_scores.data + c;
#pragma GCC unroll 4
      for (Index at = key_range.begin * stride; at < key_range.end * stride; at += stride) {
        const Vec weight = Exp(Load(scores + at) - maximum) * reciprocal;
        Store(scores + at, weight), Store(d_scores + at, weight * (Load(d_scores + at) - mean));
      }
    }
  }

  const Matrix<float> y_, statistics_, d_y_, d_scale_, d_queries_;
  const Totals d_keys_, d_values_;
  mutable std::vector<Scratch> scratch_;
};

}  // namespace seqkit
