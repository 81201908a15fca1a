// The backward pass. Block by block from the end, it takes the steps back, and then turns the
// gates' gradients into those of the inputs and the weights while they are still in the cache.
#pragma once

#include "pass.h"

namespace seqkit {

template <class Cell, class Real>
class BackwardPass : public Pass {
  using Factor = FactorFor<Real>;
  static constexpr int kGates = Cell::kGates;
  // The plane of `d_gates` at which the gradient of the state's product begins. It is that of the
  // input's product too, unless r scales a part of it.
  static constexpr int kRecurrent = Cell::kResetsAfter ? kGates : 0;
  // The gates whose product is with h itself.
  static constexpr int kDirect = Cell::kResetsFirst ? 2 : kGates;
  // The columns of a kernel's gradient that one task adds to.
  static constexpr Index kStrip = 4 * kPanel;

 public:
  struct Workspace {
    Workspace(const Sizes& sizes, Arena& arena) {
      const Index plane = sizes.plane, tokens = RoundUp(sizes.most_tokens, kPanel);
      input_kernel = Panels<Factor>::Take(arena, kGates * plane, sizes.inputs);
      recurrent_kernel = Panels<Factor>::Take(arena, kDirect * plane, plane);
      d_gates = arena.Take<Factor>(tokens, (kRecurrent + kGates) * plane);
      d_x = arena.Take<float>(tokens, sizes.padded_inputs);
      x = arena.Take<Factor>(sizes.padded_inputs, tokens);
      h = arena.Take<Factor>(plane, tokens);
      d_h = arena.Take<float>(sizes.most_lanes, plane);
      d_memory = arena.Take<float>(sizes.most_lanes, plane);
      if (Cell::kResetsFirst) {
        candidate_kernel = Panels<Factor>::Take(arena, plane, plane);
        reset = arena.Take<Factor>(plane, tokens);
      }
    }

    Panels<Factor> input_kernel, recurrent_kernel, candidate_kernel;  // Transposed.
    // A row for each token of a block:
    Matrix<Factor> d_gates;
    Matrix<float> d_x;
    // A column for each, holding what the forward pass multiplied by the kernels:
    Matrix<Factor> x, h, reset;
    // For each lane:
    Matrix<float> d_h, d_memory;
  };

  BackwardPass(const Layer& layer, const Gradients& gradients, Arena arena)
      : Pass(layer), cell_(CellOf<Cell>(layer)), io_(gradients), work_(*this, arena) {}

  void Run(Worker& worker) const {
    ClearPadding(worker, d_x());
    PassEmptyStates(worker, io_.d_final, io_.d_initial);
    ClearWeightGradients(worker);
    if (plan_.tokens.empty()) return;
    PackKernels(worker);
    for (auto steps = plan_.blocks.rbegin(); steps != plan_.blocks.rend(); ++steps) {
      StepBack(worker, *steps);
      if (d_x().data) ToInputs(worker, plan_.Tokens(*steps));
      if (io_.d_weights.bias) ToWeights(worker, plan_.Tokens(*steps));
    }
  }

 private:
  Matrix<Real> d_x() const { return {static_cast<Real*>(io_.d_x), inputs}; }
  Matrix<const float> recorded(int p) const { return Gate(io_.record, p, kRecordPlanes); }

  void ClearWeightGradients(Worker& worker) const {
    const auto [input_kernel, recurrent_kernel, bias, recurrent_bias] = io_.d_weights;
    const Matrix<float> input{input_kernel, kGates * hidden}, recurrent{recurrent_kernel, input.width};
    const Row<float> biases[] = {Matrix<float>{bias, input.width}[0], ByHidden(recurrent_bias)[0]};
    ForEachOf(worker, inputs, [&](Index row) { input[row].Clear(); });
    ForEachOf(worker, hidden, [&](Index row) { recurrent[row].Clear(); });
    ForEachOf(worker, 2, [&](Index i) { biases[i].Clear(); });
  }

  void PackKernels(Worker& worker) const {
    const auto pack = [&](Panels<Factor> to, const float* kernel, Index rows, Index first_gate) {
      ForEachOf(worker, DivideUp(rows, kPanel), [&](Index panel) {
        to.Fill({panel * kPanel, (panel + 1) * kPanel}, [&](Index k, Index row) {
          const std::int32_t gate = std::int32_t(k) / std::int32_t(plane), unit = k - gate * plane;
          const auto from = Gate(kernel, first_gate + gate, kGates);
          Vec column{};
          for (int i = 0; i < kLanes; ++i) {
            column[i] = unit < hidden && row + i < rows ? from[row + i].data[unit] : 0;
          }
          return Rounded<Real>(column);
        });
      });
    };
    const auto& weights = layer_.weights;
    if (d_x().data) pack(work_.input_kernel, weights.input_kernel, inputs, 0);
    pack(work_.recurrent_kernel, weights.recurrent_kernel, hidden, 0);
    if (Cell::kResetsFirst) pack(work_.candidate_kernel, weights.recurrent_kernel, hidden, 2);
  }

  // A turn finishes one step and begins the one before it, so that only its product needs what
  // other workers have made.
  void StepBack(Worker& worker, Range steps) const {
    constexpr Index kTurns = 1 + Cell::kResetsFirst;
    Recur(worker, plan_.Lanes(steps.begin), kTurns * steps.size() + 1, [&](Index turn, Patch all) {
      const auto at = [&](Index step, auto part) {
        const Patch patch{all.rows.Below(plan_.Lanes(step)), all.units};
        const Index row = plan_.First(step) - plan_.First(steps.begin);
        (this->*part)(step, patch, work_.d_gates.From(row));
      };
      const Index step = steps.end - 1 - turn / kTurns;
      if constexpr (Cell::kResetsFirst) {
        if (turn % 2) return at(step, &BackwardPass::ThroughReset);
      }
      if (step + 1 < steps.end) at(step + 1, &BackwardPass::ThroughProduct);
      if (step >= steps.begin) at(step, &BackwardPass::ThroughCell);
    });
  }

  void ThroughCell(Index step, Patch patch, Matrix<Factor> d_gates) const {
    const auto d_y = ByHidden(static_cast<const Real*>(io_.d_y));
    for (Index lane = patch.rows.begin; lane < patch.rows.end; ++lane) {
      const Index index = plan_.First(step) + lane;
      const Token token = plan_.tokens[index];
      const Row<float> d_h = work_.d_h[lane], d_memory = work_.d_memory[lane];
      if (token.last) {
        d_h.Copy(ByHidden(io_.d_final.h)[token.store], patch.units);
        d_memory.Copy(ByHidden(io_.d_final.c)[token.store], patch.units);
      }
      const Row<const Real> d_output = d_y[token.slot];
      const Row<Factor> out = d_gates[lane];
      Row<const float> records[kRecordPlanes];
      for (int p = 0; p < kRecordPlanes; ++p) records[p] = recorded(p)[index];

      for (Index u = patch.units.begin; u < RoundUp(patch.units.end, kPanel); u += kLanes) {
        Record record;
        for (int p = 0; p < kRecordPlanes; ++p) record[p] = records[p][u];
        const State d = u < hidden ? State{d_h[u] + d_output[u], d_memory[u]} : State{};
        Vec d_x[kGates];
        d_memory.Set(u, cell_.PullBack(record, d, d_x));
        for (int g = 0; g < kGates; ++g) {
          out.Set(g * plane + u, d_x[g]);
          if (kRecurrent) out.Set((kRecurrent + g) * plane + u, g < 2 ? d_x[g] : d_x[g] * record[0]);
        }
      }
    }
  }

  void ThroughReset(Index step, Patch patch, Matrix<Factor> d_gates) const {
    Multiply(Plane(d_gates, 2), work_.candidate_kernel, work_.d_h, patch.rows, patch.units);
    for (Index lane = patch.rows.begin; lane < patch.rows.end; ++lane) {
      const Index index = plan_.First(step) + lane;
      const auto r = recorded(0)[index], before = recorded(4)[index];
      const auto d_reset = work_.d_h[lane], d_memory = work_.d_memory[lane];
      for (Index u = patch.units.begin; u < patch.units.end; u += kLanes) {
        Vec d_r;
        d_memory.Set(u, d_memory[u] + Cell::PullBackReset(r[u], before[u], d_reset[u], d_r));
        d_gates[lane].Set(u, d_r);
      }
    }
  }

  void ThroughProduct(Index step, Patch patch, Matrix<Factor> d_gates) const {
    Multiply(Plane(d_gates, kRecurrent), work_.recurrent_kernel, work_.d_h, patch.rows, patch.units);
    for (Index lane = patch.rows.begin; lane < patch.rows.end; ++lane) {
      const Index id = plan_.tokens[plan_.First(step) + lane].load;
      if (id < 0) continue;
      const Row<float> d_h = work_.d_h[lane], d_memory = work_.d_memory[lane];
      for (Index u = patch.units.begin; u < patch.units.end; u += kLanes) {
        ByHidden(io_.d_initial.h)[id].Set(u, Cell::kIsLstm ? d_h[u] : d_h[u] + d_memory[u]);
        ByHidden(io_.d_initial.c)[id].Set(u, d_memory[u]);
      }
    }
  }

  void ToInputs(Worker& worker, Range tokens) const {
    const Grid grid = Spread(worker, tokens.size(), inputs);
    worker.ForEach(grid.size(), [&](Index task) {
      const auto [rows, columns] = grid[task];
      Multiply(work_.d_gates, work_.input_kernel, work_.d_x, rows, columns);
      for (Index i = rows.begin; i < rows.end; ++i) {
        d_x()[plan_.tokens[tokens.begin + i].slot].Copy(work_.d_x[i], columns);
      }
    });
  }

  void ToWeights(Worker& worker, Range tokens) const {
    ForEachOf(worker, DivideUp(tokens.size(), kPanel), [&](Index panel) {
      const Index first = tokens.begin + panel * kPanel;
      GatherFactors(Range{first, first + kPanel}.Below(tokens.end), panel * kPanel);
    });
    const Index strips = DivideUp(hidden, kStrip), tasks = 2 * kGates * strips;
    const Index parts = DivideUp(2 * worker.team_size(), tasks);
    worker.ForEach(tasks * parts, [&](Index i) {
      const Index task = i / parts, strip = task / 2;
      const Range own = Range{0, kStrip}.Below(hidden - strip % strips * kStrip);
      AddToWeights(task % 2, strip / strips, strip % strips * kStrip, own, tokens.size(), i % parts,
                   parts);
    });
  }

  // Fills a panel's worth of columns, with zeros where there are no tokens left.
  void GatherFactors(Range tokens, Index column) const {
    const auto gather = [&](Matrix<Factor> to, Index size, auto read) {
      for (Index first = 0; first < size; first += kPanel) {
        alignas(64) Factor square[kPanel][kPanel] = {};
        for (Index i = 0; i < tokens.size(); ++i) {
          for (Index v = 0; v < kPanel; v += kLanes) {
            Store(square[i] + v, read(tokens.begin + i, first + v));
          }
        }
        for (Index row = 0; row < kPanel; ++row) {
          Factor* out = to[first + row].data + column;
          for (Index i = 0; i < kPanel; ++i) out[i] = square[i][row];
        }
      }
    };
    const Matrix<const Real> x{static_cast<const Real*>(layer_.x), inputs};
    const auto y = ByHidden(static_cast<const Real*>(io_.y));
    gather(work_.x, inputs, [&](Index i, Index k) { return x[plan_.tokens[i].slot][k]; });
    gather(work_.h, hidden, [&](Index i, Index u) {
      if (!Cell::kIsLstm) return recorded(4)[i][u];
      const Token& token = plan_.tokens[i];
      if (token.first) return ByHidden(layer_.initial.h)[token.load][u];
      return y[token.slot + (layer_.reverse ? 1 : -1)][u];
    });
    if (Cell::kResetsFirst) {
      gather(work_.reset, hidden, [&](Index i, Index u) { return recorded(3)[i][u]; });
    }
  }

  void AddToWeights(bool recurrent, Index gate, Index first, Range own, Index tokens, Index part,
                    Index parts) const {
    const auto& d = io_.d_weights;
    const auto d_gate = work_.d_gates.Columns((recurrent * kRecurrent + gate) * plane + first, RoundUp(own.end, kPanel));
    alignas(64) float words[kBlockTokens * kStrip];
    const Panels<Factor> strip{words, tokens};
    strip.Fill(own, [&](Index token, Index u) { return d_gate[token][u]; });

    const auto left = !recurrent ? work_.x : gate < kDirect ? work_.h : work_.reset;
    const auto out = Gate(recurrent ? d.recurrent_kernel : d.input_kernel, gate, kGates);
    const Range rows = Range{0, recurrent ? hidden : inputs}.Part(part, parts, kTileRows);
    Multiply(left, strip, out.Columns(first, own.end), rows, own, /*add=*/true);

    const auto biases = recurrent ? ByHidden(d.recurrent_bias) : Gate(d.bias, gate, kGates);
    if (part > 0 || !biases.data || (recurrent && gate != 2)) return;
    for (Index u = 0; u < own.end; u += kLanes) {
      Vec sum{};
      for (Index token = 0; token < tokens; ++token) sum += d_gate[token][u];
      biases[0].Set(first + u, biases[0][first + u] + sum);
    }
  }

  const Cell cell_;
  const Gradients io_;
  const Workspace work_;
};

}  // namespace seqkit
