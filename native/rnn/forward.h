// The forward sweep. For each block, it projects the inputs in one matmul and then runs the steps.
#pragma once

#include "core/thin.h"
#include "rnn/sweep.h"

namespace seqkit {

template <class Cell, class Real>
class ForwardSweep : public Sweep {
  using Factor = FactorFor<Real>;
  static constexpr int kGates = Cell::kGates;
  // Up to this many slots, reading the weights in place is faster than packing them.
  static constexpr Index kFewSlots = 32;

 public:
  using Io = Outputs;

  struct Kernels {
    Kernels(const Sizes& sizes, Arena& arena)
        : in_place(sizeof(Real) == 4 && sizes.slots() <= kFewSlots) {
      if (in_place) return;
      input = Panels<Factor>::Take(arena, sizes.inputs, kGates * sizes.plane);
      recurrent = Panels<Factor>::Take(arena, sizes.hidden, kGates * sizes.plane);
    }

    void Pack(Worker& worker, const Layer& layer) const {
      const auto pack = [&](Panels<Factor> to, const float* kernel) {
        worker.ForMany(DivideUp(to.depth, kPanel), [&](Index i) {
          for (Index gate = 0; gate < kGates; ++gate) {
            const auto from = Gate(layer, kernel, gate, kGates);
            to.FromColumn(gate * RoundUp(layer.hidden, kPanel))
                .template Fill<Real>(Range{i * kPanel, (i + 1) * kPanel}.Below(to.depth),
                                     {0, layer.hidden}, [&](Index k) { return from[k]; });
          }
        });
      };
      if (in_place) return;
      pack(input, layer.weights.input_kernel);
      pack(recurrent, layer.weights.recurrent_kernel);
    }

    const bool in_place;
    Panels<Factor> input, recurrent;
  };

  struct Workspace {
    Workspace(const Sizes& sizes, Index /*route*/, Arena& arena) {
      const Index planes = kGates * sizes.plane, lanes = sizes.most_lanes;
      x = arena.Take<Factor>(sizes.most_tokens, sizes.padded_inputs);
      projected = arena.Take<float>(sizes.most_tokens, planes);
      products = arena.Take<float>(lanes, planes);
      memory = arena.Take<float>(lanes, sizes.plane);
      for (auto& buffer : h) buffer = arena.Take<Factor>(lanes, sizes.plane);
      if (Cell::kResetsFirst) reset = arena.Take<Factor>(lanes, sizes.plane);
    }

    // For each token of a block:
    Matrix<Factor> x;
    Matrix<float> projected;
    // For each lane:
    Matrix<float> products, memory;
    Matrix<Factor> h[2];  // A step reads one and writes the other.
    Matrix<Factor> reset;
  };

  ForwardSweep(const Layer& layer, const Route& route, const Outputs& outputs,
               const Kernels& kernels, const Workspace& work)
      : Sweep(layer, route), cell_(layer.replace), out_(outputs), kernels_(kernels), work_(work) {}

  void Run(Worker& worker) const {
    worker.ForMany(route_.Lanes(0), [&](Index lane) { StartRun(0, lane, units); });
    for (const Range steps : route_.blocks) {
      const Range tokens = route_.Tokens(steps);
      Project(worker, tokens);
      const Index phases = (1 + Cell::kResetsFirst) * (1 + kernels_.in_place);
      Recur(worker, route_.Lanes(steps.begin), phases * steps.size(),
            [&](Index phase, Patch patch) {
              const Index step = steps.begin + phase / phases;
              const auto projected = work_.projected.From(route_.firsts[step] - tokens.begin);
              patch.rows = patch.rows.Below(route_.Lanes(step));
              RunPhase(step, phase % phases, patch, projected, tokens.size());
            });
    }
  }

  static void Finish(Worker&, const Layer&, const Outputs&, const std::vector<ForwardSweep>&) {}

 private:
  Matrix<const Real> x() const { return {static_cast<const Real*>(layer_.x), inputs}; }
  Matrix<Real> y() const { return ByHidden(static_cast<Real*>(out_.y)); }
  Row<const float> bias(int gate) const {
    return Gate(*this, layer_.weights.bias, gate, kGates)[0];
  }

  void Project(Worker& worker, Range tokens) const {
    worker.ForMany(tokens.size(),
                   [&](Index i) { work_.x[i].Copy(x()[route_.Slot(tokens.begin + i)]); });
    if (kernels_.in_place) {
      return worker.ForEach(worker.team_size(), [&](Index i) {
        const Patch patch{{0, tokens.size()}, units.Part(i, worker.team_size(), kPanel)};
        MultiplyInPlace(work_.x.Columns(0, inputs), layer_.weights.input_kernel, work_.projected,
                        {0, kGates}, patch);
      });
    }
    const Grid grid = Spread(worker, tokens.size(), kGates * plane);
    worker.ForEach(grid.size(), [&](Index i) {
      Multiply(work_.x, kernels_.input, work_.projected, grid[i].rows, grid[i].units);
    });
  }

  // A step is a matmul and then elementwise work, or two of each for a GRU that resets first. With
  // weights in place, a task's matmul does not produce its own units, so it is a separate phase.
  void RunPhase(Index step, Index phase, Patch patch, Matrix<float> projected, Index block) const {
    const bool in_place = kernels_.in_place, resets = Cell::kResetsFirst && phase < 1 + in_place;
    const Matrix<Factor> left = Cell::kResetsFirst && !resets ? work_.reset : work_.h[step % 2];
    const Range gates = !Cell::kResetsFirst ? Range{0, kGates} : resets ? Range{0, 2} : Range{2, 3};
    if (!in_place) {
      PrefetchQueue prefetches;
      if (!resets) QueuePrefetches(prefetches, step, patch, block);
      MultiplyGates(left, gates, patch, &prefetches);
    } else if (phase % 2 == 0) {
      return MultiplyInPlace(left.Columns(0, hidden), layer_.weights.recurrent_kernel,
                             work_.products, gates, patch);
    }
    resets ? Reset(patch, projected) : Step(step, patch, projected);
  }

  // Loads the initial state into a lane, for a step at which a run begins.
  void StartRun(Index step, Index lane, Range unit_range) const {
    const Index id = route_.tokens[route_.firsts[step] + lane].load;
    const auto [h, c] = layer_.initial;
    work_.h[step % 2][lane].Copy(ByHidden(h)[id], unit_range);
    work_.memory[lane].Copy(ByHidden(Cell::kIsLstm ? c : h)[id], unit_range);
  }

  // Queues the memory that this step will write, and its share of the next block's inputs.
  void QueuePrefetches(PrefetchQueue& prefetches, Index step, Patch patch, Index block) const {
    for (Index lane = patch.rows.begin; lane < patch.rows.end; ++lane) {
      const Index token = route_.firsts[step] + lane;
      prefetches.Add(y()[route_.Slot(token)], patch.units);
      prefetches.Add(Recorded(out_.record, token), kRecordPlanes, patch.units);
      if (patch.units.begin == 0) prefetches.Add(x()[route_.Slot(token + block)]);
    }
  }

  // Computes one contiguous range of the gates' columns, in proportion to the patch's units.
  void MultiplyInPlace(Matrix<Factor> left, const float* kernel, Matrix<float> out, Range gates,
                       Patch patch) const {
    const auto at = [&](Index unit) { return gates.begin * hidden + gates.size() * unit; };
    if constexpr (sizeof(Real) == 4) {
      MultiplyThin(left, Matrix<const float>{kernel, kGates * hidden}, out, patch.rows,
                   {at(patch.units.begin), at(patch.units.end)});
    }
  }

  void MultiplyGates(Left left, Range gates, Patch patch, PrefetchQueue* prefetches) const {
    const auto multiply = [&](Range columns) {
      Multiply(left, kernels_.recurrent, work_.products, patch.rows, columns, prefetches);
    };
    if (patch.units.size() == hidden) return multiply({gates.begin * plane, gates.end * plane});
    for (Index gate = gates.begin; gate < gates.end; ++gate) {
      multiply({gate * plane + patch.units.begin, gate * plane + patch.units.end});
    }
  }

  // The first half of a step, for a GRU that resets first.
  void Reset(Patch patch, Matrix<float> projected) const {
    for (Index lane = patch.rows.begin; lane < patch.rows.end; ++lane) {
      const auto x_r = projected[lane], h_r = work_.products[lane], h = work_.memory[lane];
      const Row<Factor> reset = work_.reset[lane];
      ForVectors(patch.units,
                 [&](auto u) { reset.Set(u, Sigmoid(x_r[u] + bias(0)[u] + h_r[u]) * h[u]); });
    }
  }

  [[gnu::noinline, gnu::flatten]] void Step(Index step, Patch patch,
                                            Matrix<float> projected) const {
    const Row<const float> recurrent_bias = ByHidden(layer_.weights.recurrent_bias)[0];
    for (Index lane = patch.rows.begin; lane < patch.rows.end; ++lane) {
      const Index index = route_.firsts[step] + lane;
      const Token token = route_.tokens[index];
      const Row<float> memory = work_.memory[lane];
      const Row<Factor> next_h = work_.h[(step + 1) % 2][lane];
      const Row<Real> output = y()[token.slot];
      const Index apart = kernels_.in_place ? hidden : plane;
      const Planes<float> from_x{projected[lane].data, apart, hidden};
      const Planes<float> from_h{work_.products[lane].data, apart, hidden};
      const Planes<const float> biases{layer_.weights.bias, hidden, hidden};
      const Planes<float> records = Recorded(out_.record, index);

      ForVectors(patch.units, [&](auto u) {
        Vec x[kGates], h[kGates];
#pragma GCC unroll 4
        for (int g = 0; g < kGates; ++g) x[g] = from_x[g][u] + biases[g][u], h[g] = from_h[g][u];
        if (Cell::kResetsAfter && recurrent_bias.data) h[2] += recurrent_bias[u];
        Record record;
        State state = cell_.Step(x, h, memory[u], record);
        state.h = Rounded<Real>(state.h);
        memory.Set(u, Cell::kIsLstm ? state.memory : state.h);
        next_h.Set(u, state.h);
        output.Set(u, state.h);
        if (!records.data) return;
#pragma GCC unroll 5
        for (int p = 0; p < kRecordPlanes; ++p) records[p].Set(u, record[p]);
      });

      if (!token.last) continue;
      ByHidden(out_.final.h)[token.store].Copy(output, patch.units);
      ByHidden(out_.final.c)[token.store].Copy(memory, patch.units);
      if (lane < route_.Lanes(step + 1)) StartRun(step + 1, lane, patch.units);
    }
  }

  const Cell cell_;
  const Outputs out_;
  const Kernels& kernels_;
  const Workspace work_;
};

}  // namespace seqkit
