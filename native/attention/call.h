// One call of attention, and how both passes fill their tiles from it.
#pragma once

#include "attention/tile.h"
#include "core/passes.h"
#include "core/sequences.h"

namespace seqkit {

struct Shape {
  Index query_rows, query_time, key_rows, key_time, segments;
  Index heads, key_heads, key_size, value_size;
  Index room;    // In the cache, or 0.
  Index half;    // Whether keys and values are bfloat16. All else is float32.
  Index causal;  // This and the next are as for attend.
  Index window;  // Or 0.
  Index cores;

  Index query_slots() const { return query_rows * query_time; }
  Index key_slots() const { return key_rows * key_time; }
  Index shared() const { return heads / key_heads; }
};

// The keys or the values: first those in a cache, which is a ring, and then those of a batch.
struct Source {
  void *cached, *fresh;
  Index width;
};

// The arguments, in the order of seqkit/ops/attention/native.py.
class Call : protected Shape {
 public:
  double work() const {
    double pairs = 0;
    for (Index id = 0; id < segments; ++id) {
      const Index keys = std::min(KeyCount(id), window ? 2 * window : kFar);
      pairs += 1.0 * RoundUp(query_ids_[id].size() * shared(), kPanel) * keys;
    }
    return 2 * pairs * key_heads * (key_size + value_size);
  }

 protected:
  Call(const Shape& shape, Arrays& arrays)
      : Shape(shape),
        query_ids_(Integers(arrays, query_slots(), kRequired), query_rows, query_time, segments),
        key_ids_(Integers(arrays, key_slots(), kRequired), key_rows, key_time, segments),
        offset_(Integers(arrays, segments, kOptional)),
        reach_(Integers(arrays, query_slots(), kOptional)),
        written_(Integers(arrays, room ? segments : 0, kRequired)),
        scale_(arrays.Next<float>(1, kRequired)),
        queries_(ByQuery(arrays, key_size, kRequired)),
        keys_(NextSource(arrays, key_size)),
        values_(NextSource(arrays, value_size)) {}

  Matrix<float> ByQuery(Arrays& arrays, Index width, Need need) const {
    return {arrays.Next<float>(query_slots() * heads * width, need), width};
  }

  Index TilesOf(Index id) const { return DivideUp(query_ids_[id].size() * shared(), kQueries); }

  // Takes up tile `i` of a sequence's queries.
  void Begin(Tile& tile, Index id, Index key_head, Index i) const {
    const Range slots = query_ids_[id];
    const Range columns = Range{i * kQueries, (i + 1) * kQueries}.Below(slots.size() * shared());
    const Index offset = offset_ ? std::max(offset_[id], 0) : 0, span = window ? window - 1 : kFar;
    tile.id = id, tile.key_head = key_head, tile.count = columns.size();
    for (Index c = 0; c < tile.count; ++c) {
      const Index step = (columns.begin + c) / shared(), slot = slots.begin + step;
      const Index at = offset + step, behind = reach_ ? std::min<Index>(span, reach_[slot]) : span;
      const Index end = std::min(causal ? at + 1 : at + span + 1, KeyCount(id));
      tile.seen[c] = Range{std::max<Index>(at - behind, 0), end}.Below(end);
      tile.rows[c] = slot * heads + key_head * shared() + (columns.begin + c) % shared();
      queries_[tile.rows[c]].Prefetch();
    }
    for (Index c = 0; c < tile.count; ++c) tile.queries[c].Copy(queries_[tile.rows[c]], *scale_);
    tile.turned.FillTransposed(tile.queries, tile.count);
  }

  // Fetches each tile of the keys that those see, and calls meet().
  template <class Meet>
  void ForKeys(Tile& tile, Meet meet) const {
    const Range all = tile.SeenBy({0, tile.count});
    for (Index first = all.begin; first < all.end; first += kKeys) {
      tile.at_hand = Range{first, first + kKeys}.Below(all.end);
      half ? Fetch<Bfloat>(tile, all.end) : Fetch<float>(tile, all.end);
      meet();
    }
  }

  template <class T>
  Row<T> At(Source source, const Tile& tile, Index position) const {
    const Matrix<T> cached{static_cast<T*>(source.cached), source.width};
    const Matrix<T> fresh{static_cast<T*>(source.fresh), source.width};
    const Index past = position - Kept(tile.id);
    if (past >= 0) return fresh[(key_ids_[tile.id].begin + past) * key_heads + tile.key_head];
    return cached[(tile.id * key_heads + tile.key_head) * room + (written_[tile.id] + past) % room];
  }

  const Sequences query_ids_, key_ids_;
  const std::int32_t *offset_, *reach_, *written_;
  const float* scale_;
  const Matrix<float> queries_;
  const Source keys_, values_;

 private:
  static std::int32_t* Integers(Arrays& arrays, Index count, Need need) {
    return arrays.Next<std::int32_t>(count, need);
  }

  Source NextSource(Arrays& arrays, Index width) const {
    const Index bytes = key_heads * width * (half ? 2 : 4);
    return {arrays.Next<std::byte>(segments * room * bytes, kRequired),
            arrays.Next<std::byte>(key_slots() * bytes, kRequired), width};
  }

  Index Kept(Index id) const { return room ? std::clamp<Index>(written_[id], 0, room) : 0; }
  Index KeyCount(Index id) const { return Kept(id) + key_ids_[id].size(); }

  template <class Real>
  [[gnu::noinline]] void Fetch(const Tile& tile, Index end) const {
    constexpr Index kAhead = 8;
    for (Index k = 0; k < tile.at_hand.size(); ++k) {
      const Index position = tile.at_hand.begin + k;
      if (position + kAhead < end) {
        At<Real>(keys_, tile, position + kAhead).Prefetch();
        At<Real>(values_, tile, position + kAhead).Prefetch();
      }
      const Row<float> key = tile.keys[k], value = tile.values[k];
      key.Copy(At<Real>(keys_, tile, position)), value.Copy(At<Real>(values_, tile, position));
      if (!(causal || window) || value.IsFinite()) continue;
      // A weight of zero would not keep this from the queries that cannot see it, but a mask does.
      value.Clear(), key.data[0] = std::numeric_limits<float>::quiet_NaN();
    }
  }
};

}  // namespace seqkit
