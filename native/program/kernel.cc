// Runs any cell along a batch, from the program of one step. The forward and backward
// passes differ only in their direction.
#include "core/passes.h"
#include "core/total.h"
#include "program/sweep.h"

namespace seqkit {
namespace {

// A pass's memory, which does not depend on what is in its arrays.
struct Memory {
  Memory(const Shape& shape, Arrays& arrays, Arena& arena, bool backward = false)
      : call(shape, backward, arrays),
        scratch(ForEachCore<Scratch>(shape, arena)),
        total(arena, call.totals.data, 1, shape.widths[kTotals], call.most_routes()) {
    for (Index i = 0; i < call.most_routes(); ++i) workspaces.emplace_back(call, arena);
  }

  const Call call;
  const std::vector<Scratch> scratch;
  const Total total;
  std::vector<Sweep::Workspace> workspaces;
};

template <bool kBackward>
class Pass : Memory {
 public:
  Pass(const Shape& shape, Arrays& arrays, Arena& arena)
      : Memory(shape, arrays, arena, kBackward),
        program_(shape, kBackward, call.code, call.sizes),
        plan_(call.batch, {call.most_routes(), call.most_tokens(), program_.step_weights}) {
    const Index parts = plan_.routes.size() == 1 ? shape.cores : 1;
    for (std::size_t i = 0; i < plan_.routes.size(); ++i) {
      sweeps_.push_back(
          {call, program_, plan_.routes[i], workspaces[i], total[i], {&scratch[i], parts}});
    }
  }

  double work() const { return std::max(plan_.tokens, kFewestRows) * program_.work; }

  void Run(Worker& worker) const {
    worker.ForMany(plan_.tokens < call.slots() ? call.slots() : 0, [&](Index slot) {
      if (call.batch.ids[slot] >= 0) return;
      for (Index i = 0; i < call.outputs; ++i) call.steps[call.inputs + i][slot].Clear();
    });
    // An empty sequence keeps its initial state. Other final states are zero until written.
    worker.ForMany(call.segments, [&](Index id) {
      call.leaving[id].Copy(call.entering[plan_.has_steps[id] ? -1 : id]);
    });
    total.Clear(worker);
    RunEach(worker, sweeps_);
    total.Finish(worker);
  }

 private:
  const Program program_;
  const Plan plan_;
  std::vector<Sweep> sweeps_;
};

}  // namespace

const int operation::kInterface = 1;

std::size_t operation::WorkspaceBytes(Attributes attributes, bool /*backward*/) {
  return BytesFor<Memory>(Shape::From(attributes));
}

void operation::Run(Attributes attributes, bool backward, Arrays& arrays,
                    const Resources& resources) {
  const Shape shape = Shape::From(attributes);
  (backward ? RunPass<Pass<true>, Shape> : RunPass<Pass<false>, Shape>)(shape, arrays, resources);
}

}  // namespace seqkit
