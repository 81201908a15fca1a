// Some queries of one sequence and one key head, and the keys that they are meeting.
//
// Each query has a first and a last key, which serves causal masks, windows, offsets and flags
// alike. Scores are held as [keys, queries]. So no sum crosses the lanes of a vector, and only the
// queries are transposed, once. The query heads that share a key head are more columns of a tile.
#pragma once

#include <limits>

#include "core/product.h"

namespace seqkit {

inline constexpr Index kQueries = 128, kKeys = 96;
// A *strip* of a tile's queries skips the keys that none of them sees, kGrain at a time.
inline constexpr Index kStrip = tiles::PanelsFor(kTileRows) * kPanel, kGrain = 12;
inline constexpr Index kFar = Index{1} << 40;

struct Tile {
  Tile(Arena& arena, Index key_size, Index value_size)
      : queries(arena.Take<float>(kQueries, key_size)),
        turned(Panels<float>::Take(arena, key_size, kQueries)),
        keys(arena.Take<float>(kKeys, key_size)),
        values(arena.Take<float>(kKeys, value_size)),
        scores(arena.Take<float>(kKeys, kQueries)) {}

  Index id = 0, key_head = 0, count = 0;
  Index rows[kQueries];   // Where each query lies, among slots * heads.
  Range seen[kQueries];   // The positions of its keys. Neither end falls as the queries go on.
  Matrix<float> queries;  // Already scaled.
  Panels<float> turned;   // The same, transposed.

  Range at_hand{0, 0};  // The positions of the keys below.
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

  // The rows of `keys` that a strip must meet.
  Range MetBy(Range strip) const {
    const Range own = RowsAt(SeenBy(strip), {0, at_hand.size()});
    if (own.size() == 0) return {0, 0};
    return Range{own.begin / kGrain * kGrain, RoundUp(own.end, kGrain)}.Below(at_hand.size());
  }

  // Sets the scores of some keys and a strip, with minus infinity where a key is not seen.
  void Score(Range own, Range strip) const {
    Multiply<float>(keys, turned, scores, own, strip);
    for (Index c = strip.begin; c < std::min(strip.end, count); c += kLanes) {
      const Index lanes = std::min<Index>(kLanes, count - c);
      const Range open{RowsAt(seen[c + lanes - 1], own).begin, RowsAt(seen[c], own).end};
      if (open.begin == own.begin && open.end == own.end) continue;
      float firsts[kLanes] = {}, ends[kLanes] = {};
      for (Index i = 0; i < lanes; ++i) {
        firsts[i] = RowsAt(seen[c + i], own).begin, ends[i] = RowsAt(seen[c + i], own).end;
      }
      const Vec first = Load(firsts), end = Load(ends);
      for (const Range edge : {Range{own.begin, open.begin}, Range{open.end, own.end}}) {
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
    return {std::clamp(positions.begin - at_hand.begin, within.begin, within.end),
            std::clamp(positions.end - at_hand.begin, within.begin, within.end)};
  }
};

}  // namespace seqkit
