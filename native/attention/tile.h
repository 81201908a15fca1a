// A tile: some queries of one sequence and one key head, and the keys that are loaded for them.
//
// Each query sees one range of keys, which expresses causal masks, sliding windows, offsets and
// flags alike. Scores are held as [keys, queries]. So no sum crosses the lanes of a vector, and
// only the queries are transposed, once. In grouped-query attention, the query heads of one key
// head are further columns of the tile.
#pragma once

#include <limits>

#include "core/product.h"

namespace seqkit {

inline constexpr Index kQueries = 128, kKeys = 96;
// A strip is kStrip of a tile's queries. It skips the keys that none of them sees, in multiples of
// kGrain.
inline constexpr Index kStrip = tiles::PanelsFor(kTileRows) * kPanel, kGrain = 12;
inline constexpr Index kFar = Index{1} << 40;

struct Tile {
  Tile(Arena& arena, Index key_size, Index value_size)
      : queries(arena.Take<float>(kQueries, key_size)),
        transposed(Panels<float>::Take(arena, key_size, kQueries)),
        keys(arena.Take<float>(kKeys, key_size)),
        values(arena.Take<float>(kKeys, value_size)),
        scores(arena.Take<float>(kKeys, kQueries)) {}

  Index id = 0, key_head = 0, count = 0;
  Index rows[kQueries];   // Where each query lies, among slots * heads.
  Range seen[kQueries];   // The positions of its keys. Neither end decreases from query to query.
  Matrix<float> queries;  // Already scaled.
  Panels<float> transposed;  // The same, transposed.

  Range loaded{0, 0};  // The positions of the keys that `keys` and `values` hold.
  Matrix<float> keys, values, scores;

  Index strips() const { return DivideUp(count, kStrip); }
  Range Strip(Index i) const {
    return Range{i * kStrip, (i + 1) * kStrip}.Below(RoundUp(count, kPanel));
  }

  // The positions from the first to the last that some of these queries see.
  Range SeenBy(Range columns) const {
    Range all{kFar, 0};
    for (Index c = columns.begin; c < std::min(columns.end, count); ++c) {
      if (seen[c].size())
        all = {std::min(all.begin, seen[c].begin), std::max(all.end, seen[c].end)};
    }
    return all.Below(all.end);
  }

  // The rows of `keys` that some query of a strip sees, rounded out to kGrain.
  Range RowsSeenBy(Range strip) const {
    const Range key_range = RowsAt(SeenBy(strip), {0, loaded.size()});
    if (key_range.size() == 0) return {0, 0};
    return Range{key_range.begin / kGrain * kGrain, RoundUp(key_range.end, kGrain)}.Below(
        loaded.size());
  }

  // Sets the scores of some keys and a strip, with minus infinity where a key is not seen.
  void Score(Range key_range, Range strip) const {
    Multiply<float>(keys, transposed, scores, key_range, strip);
    for (Index c = strip.begin; c < std::min(strip.end, count); c += kLanes) {
      const Index lanes = std::min<Index>(kLanes, count - c);
      const Range open{RowsAt(seen[c + lanes - 1], key_range).begin,
                       RowsAt(seen[c], key_range).end};
      if (open.begin == key_range.begin && open.end == key_range.end) continue;
      float firsts[kLanes] = {}, ends[kLanes] = {};
      for (Index i = 0; i < lanes; ++i) {
        firsts[i] = RowsAt(seen[c + i], key_range).begin,
        ends[i] = RowsAt(seen[c + i], key_range).end;
      }
      const Vec first = Load(firsts), end = Load(ends);
      for (const Range edge :
           {Range{key_range.begin, open.begin}, Range{open.end, key_range.end}}) {
        for (Index k = edge.begin; k < edge.end; ++k) {
          float* at = scores.data + k * scores.stride + c;
          const Vec hidden = Splat(-std::numeric_limits<float>::infinity());
          Store(at, (Splat(k) >= first) & (Splat(k) < end) ? Load(at) : hidden);
        }
      }
    }
  }

 private:
  Range RowsAt(Range positions, Range within) const {
    return {std::clamp(positions.begin - loaded.begin, within.begin, within.end),
            std::clamp(positions.end - loaded.begin, within.begin, within.end)};
  }
};

}  // namespace seqkit
