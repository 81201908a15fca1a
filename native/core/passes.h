// Helpers that implement operation.h from two classes: a forward pass and a backward pass.
//
// A pass is constructed from a Shape (the call's attributes, including the `cores` to plan for),
// and its constructor takes its arrays and allocates its workspace. Every worker calls its Run. Its
// work() estimates the number of multiplications.
#pragma once

#include "core/matrix.h"
#include "core/team.h"

namespace seqkit {

// Measures a pass's workspace, by constructing it with null arrays and null memory.
template <class Pass, class Shape>
std::size_t BytesFor(const Shape& shape) {
  Arrays none(Arrays::kAllNull);
  Arena arena(nullptr);
  Pass{shape, none, arena};
  return arena.used();
}

template <class Pass, class Shape>
void RunPass(const Shape& shape, Arrays& arrays, const Resources& resources) {
  Arena arena(resources.workspace);
  const auto pass = std::make_shared<const Pass>(shape, arrays, arena);
  const Index most = std::min<Index>(resources.threads, shape.cores);
  RunTogether(pass, WorkersFor(pass->work(), most), resources);
}

// Allocates a Scratch for each worker.
template <class Scratch, class Shape>
std::vector<Scratch> ForEachCore(const Shape& shape, Arena& arena) {
  std::vector<Scratch> each;
  for (Index i = 0; i < shape.cores; ++i) each.emplace_back(shape, arena);
  return each;
}

}  // namespace seqkit
