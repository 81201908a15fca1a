// The sizes that follow from a layer's shape and from the caches.
#pragma once

#include <algorithm>

#include "core/plan.h"
#include "rnn/layer.h"

namespace seqkit {

inline constexpr Index kBlockTokens = 512;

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
