// The forward pass. Block by block, it projects the inputs in one product and then takes the steps.
#pragma once

#include "pass.h"

namespace seqkit {

template <class Cell, class Real>
class ForwardPass : public Pass {
  using Factor = FactorFor<Real>;
  static constexpr int kGates = Cell::kGates;

 public:
  struct Workspace {
    Workspace(const Sizes& sizes, Arena& arena) {
      const Index planes = kGates * sizes.plane, lanes = sizes.most_lanes;
      packs = sizeof(Real) < 4 || sizes.hidden % kPanel || sizes.slots() > kTileRows;
      if (packs) {
        input_kernel = Panels<Factor>::Take(arena, sizes.inputs, planes);
        recurrent_kernel = Panels<Factor>::Take(arena, sizes.hidden, planes);
      }
      x = arena.Take<Factor>(sizes.most_tokens, sizes.padded_inputs);
      projected = arena.Take<float>(sizes.most_tokens, planes);
      products = arena.Take<float>(lanes, planes);
      memory = arena.Take<float>(lanes, sizes.plane);
      for (auto& buffer : h) buffer = arena.Take<Factor>(lanes, sizes.plane);
      if (Cell::kResetsFirst) reset = arena.Take<Factor>(lanes, sizes.plane);
    }

    bool packs;  // For a handful of tokens, the kernels are better read where they lie.
    Panels<Factor> input_kernel, recurrent_kernel;
    // For each token of a block:
    Matrix<Factor> x;
    Matrix<float> projected;
    // For each lane:
    Matrix<float> products, memory;
    Matrix<Factor> h[2];  // A step reads one and writes the other.
    Matrix<Factor> reset;
  };

  ForwardPass(const Layer& layer, const Outputs& outputs, Arena arena)
      : Pass(layer), cell_(CellOf<Cell>(layer)), out_(outputs), work_(*this, arena) {
    if (work_.packs) return;
    const auto in_place = [&](const float* kernel, Index depth) {
      return Panels<Factor>{const_cast<float*>(kernel), depth, kPanel, kGates * hidden};
    };
    work_.input_kernel = in_place(layer.weights.input_kernel, inputs);
    work_.recurrent_kernel = in_place(layer.weights.recurrent_kernel, hidden);
  }

  void Run(Worker& worker) const {
    ClearPadding(worker, y());
    PassEmptyStates(worker, layer_.initial, out_.final);
    if (plan_.tokens.empty()) return;
    if (work_.packs) ForEachOf(worker, kGates * plane / kPanel, [&](Index i) { PackKernels(i); });
    ForEachOf(worker, plan_.Lanes(0), [&](Index lane) { StartRun(0, lane, units); });

    for (const Range steps : plan_.blocks) {
      const Range tokens = plan_.Tokens(steps);
      Project(worker, tokens);
      constexpr Index kTurns = 1 + Cell::kResetsFirst;
      Recur(worker, plan_.Lanes(steps.begin), kTurns * steps.size(), [&](Index turn, Patch patch) {
        const Index step = steps.begin + turn / kTurns;
        const auto projected = work_.projected.From(plan_.First(step) - tokens.begin);
        patch.rows = patch.rows.Below(plan_.Lanes(step));
        if constexpr (Cell::kResetsFirst) {
          if (turn % 2 == 0) return Reset(step, patch, projected);
          MultiplyGates(work_.reset, {2, 3}, patch);
        } else {
          MultiplyGates(work_.h[step % 2], {0, kGates}, patch);
        }
        Step(step, patch, projected);
      });
    }
  }

 private:
  Matrix<Real> y() const { return ByHidden(static_cast<Real*>(out_.y)); }
  Row<const float> bias(int gate) const { return Gate(layer_.weights.bias, gate, kGates)[0]; }

  void PackKernels(Index panel) const {
    const Index first = panel * kPanel, gate = first / plane;
    const auto pack = [&](Panels<Factor> to, const float* kernel) {
      const auto from = Gate(kernel, gate, kGates);
      to.Fill({first, first + kPanel},
              [&](Index k, Index column) { return Rounded<Real>(from[k][column - gate * plane]); });
    };
    pack(work_.input_kernel, layer_.weights.input_kernel);
    pack(work_.recurrent_kernel, layer_.weights.recurrent_kernel);
  }

  void Project(Worker& worker, Range tokens) const {
    const Matrix<const Real> x{static_cast<const Real*>(layer_.x), inputs};
    ForEachOf(worker, tokens.size(),
              [&](Index i) { work_.x[i].Copy(x[plan_.tokens[tokens.begin + i].slot]); });
    const Grid grid = Spread(worker, tokens.size(), kGates * plane);
    worker.ForEach(grid.size(), [&](Index i) {
      Multiply(work_.x, work_.input_kernel, work_.projected, grid[i].rows, grid[i].units);
    });
  }

  // Readies a lane for a step at which a run begins.
  void StartRun(Index step, Index lane, Range own) const {
    const Index id = plan_.tokens[plan_.First(step) + lane].load;
    const auto [h, c] = layer_.initial;
    work_.h[step % 2][lane].Copy(ByHidden(h)[id], own);
    work_.memory[lane].Copy(ByHidden(Cell::kIsLstm ? c : h)[id], own);
  }

  void MultiplyGates(Matrix<Factor> left, Range gates, Patch patch) const {
    const auto multiply = [&](Range columns) {
      Multiply(left, work_.recurrent_kernel, work_.products, patch.rows, columns);
    };
    if (patch.units.size() == hidden) return multiply({gates.begin * plane, gates.end * plane});
    for (Index gate = gates.begin; gate < gates.end; ++gate) {
      multiply({gate * plane + patch.units.begin, gate * plane + patch.units.end});
    }
  }

  // The first half of a step, for a GRU that resets first.
  void Reset(Index step, Patch patch, Matrix<float> projected) const {
    MultiplyGates(work_.h[step % 2], {0, 2}, patch);
    for (Index lane = patch.rows.begin; lane < patch.rows.end; ++lane) {
      const auto x_r = Plane(projected, 0)[lane], h_r = work_.products[lane];
      for (Index u = patch.units.begin; u < patch.units.end; u += kLanes) {
        work_.reset[lane].Set(u, Cell::Reset(x_r[u] + bias(0)[u], h_r[u], work_.memory[lane][u]));
      }
    }
  }

  void Step(Index step, Patch patch, Matrix<float> projected) const {
    const Row<const float> recurrent_bias = ByHidden(layer_.weights.recurrent_bias)[0];
    for (Index lane = patch.rows.begin; lane < patch.rows.end; ++lane) {
      const Index index = plan_.First(step) + lane;
      const Token token = plan_.tokens[index];
      const Row<float> memory = work_.memory[lane];
      const Row<Factor> next_h = work_.h[(step + 1) % 2][lane];
      const Row<Real> output = y()[token.slot];
      Row<float> from_x[kGates], from_h[kGates], records[kRecordPlanes];
      Row<const float> biases[kGates];
      for (int g = 0; g < kGates; ++g) {
        from_x[g] = Plane(projected, g)[lane], from_h[g] = Plane(work_.products, g)[lane];
        biases[g] = bias(g);
      }
      for (int p = 0; p < kRecordPlanes; ++p) {
        records[p] = Gate(out_.record, p, kRecordPlanes)[index];
      }

      for (Index u = patch.units.begin; u < patch.units.end; u += kLanes) {
        Vec x[kGates], h[kGates];
        for (int g = 0; g < kGates; ++g) x[g] = from_x[g][u] + biases[g][u], h[g] = from_h[g][u];
        if (Cell::kResetsAfter) h[2] += recurrent_bias[u];
        Record record;
        State state = cell_.Step(x, h, memory[u], record);
        state.h = Rounded<Real>(state.h);
        memory.Set(u, Cell::kIsLstm ? state.memory : state.h);
        next_h.Set(u, state.h);
        output.Set(u, state.h);
        for (int p = 0; p < kRecordPlanes; ++p) records[p].Set(u, record[p]);
      }

      if (!token.last) continue;
      ByHidden(out_.final.h)[token.store].Copy(output, patch.units);
      ByHidden(out_.final.c)[token.store].Copy(memory, patch.units);
      if (lane < plan_.Lanes(step + 1)) StartRun(step + 1, lane, patch.units);
    }
  }

  const Cell cell_;
  const Outputs out_;
  Workspace work_;
};

}  // namespace seqkit
