// A whole pass: the setup, a sweep along each route, and the final reduction.
#pragma once

#include "rnn/sweep.h"

namespace seqkit {

// Direction is ForwardSweep or BackwardSweep. Its Kernels are the weights, packed once for all
// routes, and each route has its own Workspace.
template <class Direction>
class Pass {
  using Io = typename Direction::Io;

 public:
  static std::size_t WorkspaceBytes(const Sizes& sizes) {
    Arena arena(nullptr);
    typename Direction::Kernels{sizes, arena};
    for (Index i = 0; i < sizes.most_routes; ++i) typename Direction::Workspace{sizes, i, arena};
    return arena.used();
  }

  Pass(const Layer& layer, const Io& io, Arena arena)
      : layer_(layer),
        sizes_(layer),
        plan_(
            {layer.rows, layer.time, layer.segments, layer.reverse != 0, layer.ids, layer.reset,
             layer.done},
            {sizes_.most_routes, sizes_.most_tokens, layer.hidden * layer.gates() * layer.hidden}),
        io_(io),
        kernels_(sizes_, arena) {
    for (const Route& route : plan_.routes) {
      const typename Direction::Workspace work(sizes_, sweeps_.size(), arena);
      sweeps_.emplace_back(layer_, route, io, kernels_, work);
    }
  }

  double work() const { return 1.0 * std::max(plan_.tokens, kFewestRows) * sizes_.weight_count; }

  void Run(Worker& worker) const {
    FillIdleParts(worker, io_);
    if (!sweeps_.empty()) kernels_.Pack(worker, layer_);
    RunEach(worker, sweeps_);
    Direction::Finish(worker, layer_, io_, sweeps_);
  }

 private:
  void FillIdleParts(Worker& worker, const Outputs& out) const {
    ClearPadding(worker, out.y, sizes_.hidden);
    PassEmptyStates(worker, layer_.initial, out.final);
  }

  void FillIdleParts(Worker& worker, const Gradients& io) const {
    ClearPadding(worker, io.d_x, sizes_.inputs);
    PassEmptyStates(worker, io.d_final, io.d_initial);
  }

  void ClearPadding(Worker& worker, void* values, Index width) const {
    if (!values || plan_.tokens == sizes_.slots()) return;
    const Matrix<std::byte> bytes{static_cast<std::byte*>(values), width * (sizes_.half ? 2 : 4)};
    worker.ForMany(sizes_.slots(), [&](Index slot) {
      if (layer_.ids[slot] < 0) bytes[slot].Clear();
    });
  }

  // Copies the states of empty sequences straight through, and zeroes those of the others.
  void PassEmptyStates(Worker& worker, States<const float> from, States<float> to) const {
    worker.ForMany(sizes_.segments, [&](Index id) {
      const Index source = plan_.has_steps[id] ? -1 : id;
      Gate(sizes_, to.h, 0, 1)[id].Copy(Gate(sizes_, from.h, 0, 1)[source]);
      Gate(sizes_, to.c, 0, 1)[id].Copy(Gate(sizes_, from.c, 0, 1)[source]);
    });
  }

  const Layer layer_;
  const Sizes sizes_;
  const Plan plan_;
  const Io io_;
  typename Direction::Kernels kernels_;
  std::vector<Direction> sweeps_;
};

}  // namespace seqkit
