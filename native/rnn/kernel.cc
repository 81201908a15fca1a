// Picks the pass for a cell and a dtype. This file is compiled once for each instruction set.
#include "rnn/backward.h"
#include "rnn/forward.h"
#include "rnn/layer.h"
#include "rnn/pass.h"

namespace seqkit {
namespace {

// Calls `use` with a null pointer whose type selects the pass.
template <template <class, class> class Direction, class Use>
auto WithPass(const Shape& shape, Use use) {
  const auto with_cell = [&](auto cell) {
    if (shape.half)
      return use(static_cast<const Pass<Direction<decltype(cell), Bfloat>>*>(nullptr));
    return use(static_cast<const Pass<Direction<decltype(cell), float>>*>(nullptr));
  };
  if (shape.cell == CellKind::kLstm) return with_cell(Lstm(false));
  if (shape.cell == CellKind::kGru) return with_cell(Gru<false>(false));
  return with_cell(Gru<true>(false));
}

template <template <class, class> class Direction, class Io>
void Run(const Layer& layer, const Io& io, const Resources& resources) {
  WithPass<Direction>(layer, [&](auto* type) {
    using Chosen = std::remove_pointer_t<decltype(type)>;
    const auto pass = std::make_shared<Chosen>(layer, io, Arena(resources.workspace));
    RunTogether(pass, WorkersFor(pass->work(), resources.threads), resources);
  });
}

}  // namespace

std::size_t WorkspaceBytes(const Shape& shape, bool backward) {
  const auto measure = [&](auto* type) {
    return std::remove_pointer_t<decltype(type)>::WorkspaceBytes(Sizes(shape));
  };
  return backward ? WithPass<BackwardSweep>(shape, measure)
                  : WithPass<ForwardSweep>(shape, measure);
}

void Forward(const Layer& layer, const Outputs& outputs, const Resources& resources) {
  Run<ForwardSweep>(layer, outputs, resources);
}

void Backward(const Layer& layer, const Gradients& gradients, const Resources& resources) {
  Run<BackwardSweep>(layer, gradients, resources);
}

}  // namespace seqkit
