// Writes one step into each bfloat16 KV cache of a batch, in place.
//
// XLA on a CPU has no such update for bfloat16: it converts the whole array to float32 and back,
// and then copies it. There is no backward pass.
#include "core/operation.h"

namespace seqkit {
namespace {

struct Shape {
  Index batch, heads, capacity, width;
};

}  // namespace

const int operation::kInterface = 1;

std::size_t operation::WorkspaceBytes(Attributes, bool) { return 0; }

// The arrays are in the order of seqkit/ops/attention/cache_write/native.py.
void operation::Run(Attributes attributes, bool backward, Arrays& arrays, const Resources&) {
  const auto [batch, heads, capacity, width] = attributes.As<Shape>();
  Require(!backward && capacity);
  const Index rows = batch * heads, size = rows * capacity * width;
  const auto* cached = arrays.Next<const std::uint16_t>(size, kRequired);
  const auto* step = arrays.Next<const std::uint16_t>(rows * width, kRequired);
  const auto* entries = arrays.Next<const std::int32_t>(batch, kRequired);
  auto* result = arrays.Next<std::uint16_t>(size, kRequired);
  if (result != cached) std::copy_n(cached, size, result);
  for (Index row = 0; row < rows; ++row) {
    const Index entry = std::clamp<Index>(entries[row / heads], 0, capacity - 1);
    std::copy_n(step + row * width, width, result + (row * capacity + entry) * width);
  }
}

}  // namespace seqkit
