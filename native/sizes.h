// Ranges of indices, and the sizes that follow from a layer's shape and from the caches.
#pragma once

#include <algorithm>

#include "layer.h"

namespace seqkit {

inline constexpr Index kLine = 64;  // The bytes in a cache line.
// Columns are dealt with in panels of this many.
inline constexpr Index kPanel = kLine / sizeof(float);

constexpr Index DivideUp(Index n, Index by) { return (n + by - 1) / by; }
constexpr Index RoundUp(Index n, Index to) { return DivideUp(n, to) * to; }

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  Range Below(Index limit) const { return {std::min(begin, limit), std::min(end, limit)}; }

  // Part `i` of `parts` that are as equal as they can be, cut at multiples of `grain`.
  Range Part(Index i, Index parts, Index grain = 1) const {
    if (parts == 1) return *this;
    const Index grains = DivideUp(size(), grain);
    const auto cut = [&](Index k) { return begin + (k * grains / parts) * grain; };
    return Range{cut(i), cut(i + 1)}.Below(end);
  }
};

inline constexpr Index kCachedFloats = 1 << 17;  // What a core's own cache can be trusted to hold.
inline constexpr Index kMostLanes = 128, kBlockTokens = 512;
// A product of fewer rows than this takes as long, since it waits for its weights.
inline constexpr Index kFewestRows = 4;

struct Sizes : Shape {
  explicit Sizes(const Shape& shape) : Shape(shape) {}

  const Range units{0, hidden};
  // Each gate takes a *plane* of whole panels in the workspace.
  const Index plane = RoundUp(hidden, kPanel), padded_inputs = RoundUp(inputs, kPanel);
  const Index weight_count = (inputs + hidden) * gates() * hidden;

  // Each route adds up its own gradient of the weights, which must be small beside the record.
  const Index most_routes =
      2 * cores * weight_count <= slots() * kRecordPlanes * hidden ? cores : 1;
  const Index most_lanes = std::min(slots(), kMostLanes);
  // Weights that come from main memory are worth reading for more tokens at a time.
  const Index most_tokens =
      std::min(slots(), weight_count > 8 * kCachedFloats ? kBlockTokens : kBlockTokens / 2);
};

}  // namespace seqkit
