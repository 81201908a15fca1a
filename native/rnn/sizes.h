// Sizes derived from a layer's shape and from the cache sizes.
#pragma once

#include <algorithm>

#include "core/plan.h"
#include "rnn/layer.h"

namespace seqkit {

inline constexpr Index kBlockTokens = 512;

struct Sizes : Shape {
  explicit Sizes(const Shape& shape) : Shape(shape) {}

  const Range units{0, hidden};
  // In the workspace, each gate takes a *plane*: `hidden` columns, padded to whole panels.
  const Index plane = RoundUp(hidden, kPanel), padded_inputs = RoundUp(inputs, kPanel);
  const Index weight_count = (inputs + hidden) * gates() * hidden;

  // Each route accumulates its own weight gradients, so use several only if those are small
  // compared with the residuals.
  const Index most_routes =
      2 * cores * weight_count <= slots() * kRecordPlanes * hidden ? cores : 1;
  const Index most_lanes = std::min(slots(), kMostLanes);
  // Weights that do not fit in cache are better amortised over larger blocks.
  const Index most_tokens =
      std::min(slots(), weight_count > 8 * kCachedFloats ? kBlockTokens : kBlockTokens / 2);
};

}  // namespace seqkit
