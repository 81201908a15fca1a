// Multiplies every step by a gain.
#include "core/operation.h"

namespace seqkit {

const int operation::kInterface = 1;

std::size_t operation::WorkspaceBytes(Attributes, bool) { return 0; }

void operation::Run(Attributes attributes, bool backward, Arrays& arrays, const Resources&) {
  const Index slots = attributes.As<Index>();
  const float gain = *arrays.Next<float>(1, kRequired);
  const std::int32_t* ids = arrays.Next<std::int32_t>(slots, kRequired);
  const float* x = arrays.Next<float>(slots, kRequired);
  const float* from = backward ? arrays.Next<float>(slots, kRequired) : x;
  float* to = arrays.Next<float>(slots, kRequired);
  for (Index i = 0; i < slots; ++i) to[i] = ids[i] < 0 ? 0 : gain * from[i];
  if (!backward) return;
  float& d_gain = *arrays.Next<float>(1, kRequired) = 0;
  for (Index i = 0; i < slots; ++i) d_gain += ids[i] < 0 ? 0 : x[i] * from[i];
}

}  // namespace seqkit
