// The usual way to define the names of operation.h: from a class for each direction.
//
// A pass is made from a Shape, which is the call's attributes with the `cores` to plan for, and
// takes its arrays and its workspace as it is made. It has a Run for each worker, and says how
// many multiplications that is.
#pragma once

#include "core/matrix.h"
#include "core/team.h"

namespace seqkit {

// A pass that is given no arrays, and no memory, only adds up how much it needs.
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

// A Scratch for each worker.
template <class Scratch, class Shape>
std::vector<Scratch> ForEachCore(const Shape& shape, Arena& arena) {
  std::vector<Scratch> each;
  for (Index i = 0; i < shape.cores; ++i) each.emplace_back(shape, arena);
  return each;
}

}  // namespace seqkit
