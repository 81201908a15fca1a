// One call of attention, and how both passes fill their tiles from it.
#pragma once

#include "attention/tile.h"
#include "core/passes.h"
#include "core/sequences.h"

namespace seqkit {

struct Shape {
  Index query_rows, query_time, key_rows, key_time, segments;
  Index heads, key_heads, key_size, value_size;
  Index capacity;  // Of the KV cache, or 0 if there is none.
  Index half;      // Whether keys and values are bfloat16. All else is float32.
  Index masked;    // Whether a query may be kept from some keys of its own sequence.
  Index cores;

  Index query_slots() const { return query_rows * query_time; }
  Index key_slots() const { return key_rows * key_time; }
  Index group_size() const { return heads / key_heads; }
};

// The keys or the values: first those in the KV cache, a ring buffer, and then the batch's.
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
      const Range slots = query_ids_[id];
      Index keys = 0;
      for (Index slot = slots.begin; slot < slots.end; ++slot)
        keys = std::max(keys, Seen(id, slot).size());
      pairs += 1.0 * RoundUp(slots.size() * group_size(), kPanel) * keys;
    }
    return 2 * pairs * key_heads * (key_size + value_size);
  }

 protected:
  Call(const Shape& shape, Arrays& arrays)
      : Shape(shape),
        query_ids_(Integers(arrays, query_slots(), kRequired), query_rows, query_time, segments),
        key_ids_(Integers(arrays, key_slots(), kRequired), key_rows, key_time, segments),
        first_keys_(Integers(arrays, query_slots(), kRequired)),
        last_keys_(Integers(arrays, query_slots(), kRequired)),
        cache_lengths_(Integers(arrays, capacity ? segments : 0, kRequired)),
        scale_(arrays.Next<float>(1, kRequired)),
        queries_(ByQuery(arrays, key_size, kRequired)),
        keys_(NextSource(arrays, key_size)),
        values_(NextSource(arrays, value_size)) {}

  Matrix<float> ByQuery(Arrays& arrays, Index width, Need need) const {
    return {arrays.Next<float>(query_slots() * heads * width, need), width};
  }

  Index TilesOf(Index id) const { return DivideUp(query_ids_[id].size() * group_size(), kQueries); }

  // Loads tile `i` of a sequence's queries.
  void Begin(Tile& tile, Index id, Index key_head, Index i) const {
    const Range slots = query_ids_[id];
    const Range columns =
        Range{i * kQueries, (i + 1) * kQueries}.Below(slots.size() * group_size());
    tile.id = id, tile.key_head = key_head, tile.count = columns.size();
    for (Index c = 0; c < tile.count; ++c) {
      const Index slot = slots.begin + (columns.begin + c) / group_size();
      tile.seen[c] = Seen(id, slot);
      tile.rows[c] = slot * heads + key_head * group_size() + (columns.begin + c) % group_size();
      queries_[tile.rows[c]].Prefetch();
    }
    for (Index c = 0; c < tile.count; ++c) tile.queries[c].Copy(queries_[tile.rows[c]], *scale_);
    tile.transposed.FillTransposed(tile.queries, tile.count);
  }

  // Loads the keys that the tile's queries see, kKeys at a time, and calls visit() for each load.
  template <class Visit>
  void ForKeys(Tile& tile, Visit visit) const {
    const Range all = tile.SeenBy({0, tile.count});
    for (Index first = all.begin; first < all.end; first += kKeys) {
      tile.loaded = Range{first, first + kKeys}.Below(all.end);
      half ? Fetch<Bfloat>(tile, all.end) : Fetch<float>(tile, all.end);
      visit();
    }
  }

  template <class T>
  Row<T> At(Source source, const Tile& tile, Index position) const {
    const Matrix<T> cached{static_cast<T*>(source.cached), source.width};
    const Matrix<T> fresh{static_cast<T*>(source.fresh), source.width};
    const Index past = position - CachedCount(tile.id);
    if (past >= 0) return fresh[(key_ids_[tile.id].begin + past) * key_heads + tile.key_head];
    return cached[(tile.id * key_heads + tile.key_head) * capacity +
                  (cache_lengths_[tile.id] + past) % capacity];
  }

  const Sequences query_ids_, key_ids_;
  const std::int32_t *first_keys_, *last_keys_, *cache_lengths_;
  const float* scale_;
  const Matrix<float> queries_;
  const Source keys_, values_;

 private:
  static std::int32_t* Integers(Arrays& arrays, Index count, Need need) {
    return arrays.Next<std::int32_t>(count, need);
  }

  Source NextSource(Arrays& arrays, Index width) const {
    const Index bytes = key_heads * width * (half ? 2 : 4);
    return {arrays.Next<std::byte>(segments * capacity * bytes, kRequired),
            arrays.Next<std::byte>(key_slots() * bytes, kRequired), width};
  }

  Index CachedCount(Index id) const {
    return capacity ? std::clamp<Index>(cache_lengths_[id], 0, capacity) : 0;
  }
  Index KeyCount(Index id) const { return CachedCount(id) + key_ids_[id].size(); }

  // The positions of the keys that a query sees, from visible_keys in seqkit/ops/attention/call.py.
  // They are clamped, so that a broken layout cannot lead outside the arrays.
  Range Seen(Index id, Index slot) const {
    const Index end = std::clamp<Index>(Index{last_keys_[slot]} + 1, 0, KeyCount(id));
    return {std::clamp<Index>(first_keys_[slot], 0, end), end};
  }

  template <class Real>
  [[gnu::noinline]] void Fetch(const Tile& tile, Index end) const {
    constexpr Index kAhead = 8;
    for (Index k = 0; k < tile.loaded.size(); ++k) {
      const Index position = tile.loaded.begin + k;
      if (position + kAhead < end) {
        At<Real>(keys_, tile, position + kAhead).Prefetch();
        At<Real>(values_, tile, position + kAhead).Prefetch();
      }
      const Row<float> key = tile.keys[k], value = tile.values[k];
      key.Copy(At<Real>(keys_, tile, position)), value.Copy(At<Real>(values_, tile, position));
      if (!masked || value.IsFinite()) continue;
      // A weight of zero would not hide a non-finite value from the queries that must not see it.
      // The mask on the scores does hide a key, so the NaN moves there.
      value.Clear(), key.data[0] = std::numeric_limits<float>::quiet_NaN();
    }
  }
};

}  // namespace seqkit
