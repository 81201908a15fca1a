// Picks the pass for a cell and a dtype. This file is compiled once for each instruction set.
#include "layer.h"

#include "backward.h"
#include "forward.h"

namespace seqkit {
namespace {

// Calls `use` with a null pointer to the pass, which stands for its type.
template <template <class, class> class Pass, class Use>
void WithPass(const Shape& shape, Use use) {
  const auto with_cell = [&](auto cell) {
    if (shape.half) return use(static_cast<Pass<decltype(cell), Bfloat>*>(nullptr));
    use(static_cast<Pass<decltype(cell), float>*>(nullptr));
  };
  if (shape.cell == CellKind::kLstm) return with_cell(Lstm{});
  if (shape.cell == CellKind::kGru) return with_cell(Gru<false>{});
  with_cell(Gru<true>{});
}

template <template <class, class> class Pass, class Arrays>
void Run(const Layer& layer, const Arrays& arrays, const Resources& resources) {
  WithPass<Pass>(layer, [&](auto* type) {
    using Chosen = const std::remove_pointer_t<decltype(type)>;
    const auto pass = std::make_shared<Chosen>(layer, arrays, Arena(resources.workspace));
    RunTogether(pass, pass->WorkersFor(resources.threads), resources);
  });
}

}  // namespace

std::size_t WorkspaceBytes(const Shape& shape, bool backward) {
  Arena arena(nullptr);
  const auto measure = [&](auto* type) {
    typename std::remove_pointer_t<decltype(type)>::Workspace(Sizes(shape), arena);
  };
  backward ? WithPass<BackwardPass>(shape, measure) : WithPass<ForwardPass>(shape, measure);
  return arena.used();
}

void Forward(const Layer& layer, const Outputs& outputs, const Resources& resources) {
  Run<ForwardPass>(layer, outputs, resources);
}

void Backward(const Layer& layer, const Gradients& gradients, const Resources& resources) {
  Run<BackwardPass>(layer, gradients, resources);
}

}  // namespace seqkit
