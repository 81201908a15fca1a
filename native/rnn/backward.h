// The backward sweep. For each block, starting from the last, it backpropagates through the steps.
// It then computes the input and weight gradients from the gates' gradients, while those are still
// in cache.
#pragma once

#include "rnn/sweep.h"
#include "rnn/weights.h"

namespace seqkit {

template <class Cell, class Real>
class BackwardSweep : public Sweep {
  using Factor = FactorFor<Real>;
  using Sums = WeightSums<Cell, Real>;
  static constexpr int kGates = Cell::kGates, kDirect = Sums::kDirect,
                       kRecurrent = Sums::kRecurrent;

 public:
  using Io = Gradients;

  // The transposed weight matrices. `recurrent` holds the gates whose matmul reads h directly.
  struct Kernels {
    Kernels(const Sizes& sizes, Arena& arena) {
      input = Panels<Factor>::Take(arena, kGates * sizes.plane, sizes.inputs);
      recurrent = Panels<Factor>::Take(arena, kDirect * sizes.plane, sizes.plane);
      if (Cell::kResetsFirst) candidate = Panels<Factor>::Take(arena, sizes.plane, sizes.plane);
    }

    void Pack(Worker& worker, const Layer& layer) const {
      const Index plane = RoundUp(layer.hidden, kPanel), width = kGates * layer.hidden;
      const auto pack = [&](Panels<Factor> to, const float* kernel, Index height) {
        worker.ForMany(DivideUp(height, kPanel), [&](Index i) {
          for (Index first = 0; first < to.depth; first += plane) {
            const float* gate = kernel + first / plane * layer.hidden;
            to.template Fill<Real>(
                {first, first + plane}, {i * kPanel, (i + 1) * kPanel}, [&](Index k) {
                  return k - first < layer.hidden ? Column{gate + (k - first), height, width}
                                                  : Column{};
                });
          }
        });
      };
      const auto& [input_kernel, recurrent_kernel, bias, recurrent_bias] = layer.weights;
      pack(input, input_kernel, layer.inputs);
      pack(recurrent, recurrent_kernel, layer.hidden);
      if (Cell::kResetsFirst) pack(candidate, recurrent_kernel + 2 * layer.hidden, layer.hidden);
    }

    Panels<Factor> input, recurrent, candidate;
  };

  struct Workspace {
    Workspace(const Sizes& sizes, Index route, Arena& arena) : sums(sizes, route, arena) {
      d_gates = arena.Take<Factor>(sizes.most_tokens, (kRecurrent + kGates) * sizes.plane);
      d_x = arena.Take<float>(sizes.most_tokens, sizes.padded_inputs);
      d_h = arena.Take<float>(sizes.most_lanes, sizes.plane);
      d_memory = arena.Take<float>(sizes.most_lanes, sizes.plane);
    }

    typename Sums::Workspace sums;
    // For each token of a block:
    Matrix<Factor> d_gates;
    Matrix<float> d_x;
    // For each lane:
    Matrix<float> d_h, d_memory;
  };

  BackwardSweep(const Layer& layer, const Route& route, const Gradients& gradients,
                const Kernels& kernels, const Workspace& work)
      : Sweep(layer, route),
        cell_(layer.replace),
        io_(gradients),
        kernels_(kernels),
        work_(work),
        sums_(layer, route, gradients, work.sums) {}

  void Run(Worker& worker) const {
    // Matmuls read the padding columns between the planes, which nothing else writes.
    if (plane > hidden) worker.ForMany(most_tokens, [&](Index i) { work_.d_gates[i].Clear(); });
    Sums::Clear(worker, layer_, sums_.totals());
    for (auto steps = route_.blocks.rbegin(); steps != route_.blocks.rend(); ++steps) {
      StepBack(worker, *steps);
      if (io_.d_weights.bias) sums_.Add(worker, route_.Tokens(*steps), work_.d_gates);
      if (io_.d_x) ToInputs(worker, route_.Tokens(*steps));
    }
  }

  // The first route accumulates into the caller's arrays. The others are added in a fixed order.
  static void Finish(Worker& worker, const Layer& layer, const Gradients& io,
                     const std::vector<BackwardSweep>& sweeps) {
    if (sweeps.empty()) Sums::Clear(worker, layer, io.d_weights);
    for (std::size_t i = 1; i < sweeps.size(); ++i) sweeps[i].sums_.AddTo(worker, io.d_weights);
  }

 private:
  Matrix<Real> d_x() const { return {static_cast<Real*>(io_.d_x), inputs}; }
  Matrix<const Real> d_y() const { return ByHidden(static_cast<const Real*>(io_.d_y)); }

  // Each phase finishes one step and begins the previous one, so that only the matmul at its start
  // depends on other workers' results.
  void StepBack(Worker& worker, Range steps) const {
    constexpr Index kPhases = 1 + Cell::kResetsFirst;
    Recur(worker, route_.Lanes(steps.begin), kPhases * steps.size() + 1,
          [&](Index phase, Patch all) {
            const auto at = [&](Index step, auto part) {
              const Patch patch{all.rows.Below(route_.Lanes(step)), all.units};
              (this->*part)(step, patch,
                            work_.d_gates.From(route_.Tokens({steps.begin, step}).size()));
            };
            const Index step = steps.end - 1 - phase / kPhases;
            if constexpr (Cell::kResetsFirst) {
              if (phase % 2) return at(step, &BackwardSweep::ThroughReset);
            }
            if (step + 1 < steps.end) at(step + 1, &BackwardSweep::ThroughMatmul);
            if (step >= steps.begin) at(step, &BackwardSweep::ThroughCell);
          });
  }

  [[gnu::flatten]] void ThroughCell(Index step, Patch patch, Matrix<Factor> d_gates) const {
    for (Index lane = patch.rows.begin; lane < patch.rows.end; ++lane) {
      const Index index = route_.firsts[step] + lane;
      const Token token = route_.tokens[index];
      const Row<float> d_h = work_.d_h[lane], d_memory = work_.d_memory[lane];
      if (token.last) {
        d_h.Copy(ByHidden(io_.d_final.h)[token.store], patch.units);
        d_memory.Copy(ByHidden(io_.d_final.c)[token.store], patch.units);
      }
      const Row<const Real> d_output = d_y()[token.slot];
      const Planes<const float> records = Recorded(io_.record, index);
      const Planes<Factor> out{d_gates[lane].data, plane, hidden};

      ForVectors(patch.units, [&](auto u) {
        const Record record{records[0][u], records[1][u], records[2][u], records[3][u],
                            records[4][u]};
        const State d{d_output.data ? d_h[u] + d_output[u] : d_h[u], d_memory[u]};
        Vec d_gate[kGates];
        d_memory.Set(u, cell_.PullBack(record, d, d_gate));
#pragma GCC unroll 4
        for (int g = 0; g < kGates; ++g) {
          out[g].Set(u, d_gate[g]);
          if (kRecurrent) out[kRecurrent + g].Set(u, g < 2 ? d_gate[g] : d_gate[g] * record[0]);
        }
      });
    }
  }

  void ThroughReset(Index step, Patch patch, Matrix<Factor> d_gates) const {
    Multiply(Plane(d_gates, 2), kernels_.candidate, work_.d_h, patch.rows, patch.units);
    for (Index lane = patch.rows.begin; lane < patch.rows.end; ++lane) {
      const Index index = route_.firsts[step] + lane;
      const auto r = Recorded(io_.record, index)[0], before = Recorded(io_.record, index)[4];
      const auto d_reset = work_.d_h[lane], d_memory = work_.d_memory[lane];
      const Row<Factor> d_r = Plane(d_gates, 0)[lane];
      ForVectors(patch.units, [&](auto u) {
        d_r.Set(u, d_reset[u] * before[u] * (r[u] * (1.0f - r[u])));
        d_memory.Set(u, d_memory[u] + d_reset[u] * r[u]);
      });
    }
  }

  void ThroughMatmul(Index step, Patch patch, Matrix<Factor> d_gates) const {
    PrefetchQueue prefetches;
    if (step > 0) QueuePrefetches(prefetches, step - 1, patch);
    Multiply(Plane(d_gates, kRecurrent), kernels_.recurrent, work_.d_h, patch.rows, patch.units,
             &prefetches);
    for (Index lane = patch.rows.begin; lane < patch.rows.end; ++lane) {
      const Index id = route_.tokens[route_.firsts[step] + lane].load;
      if (id < 0) continue;
      const Row<float> d_h = work_.d_h[lane], d_memory = work_.d_memory[lane];
      for (Index u = patch.units.begin; u < patch.units.end; u += kLanes) {
        ByHidden(io_.d_initial.h)[id].Set(u, Cell::kIsLstm ? d_h[u] : d_h[u] + d_memory[u]);
        ByHidden(io_.d_initial.c)[id].Set(u, d_memory[u]);
      }
    }
  }

  // Queues the data that a step will read, and then the data for its weight gradients.
  void QueuePrefetches(PrefetchQueue& prefetches, Index step, Patch patch) const {
    const Range tokens{route_.firsts[step] + patch.rows.begin,
                       route_.firsts[step] + patch.rows.end};
    for (Index i = tokens.begin; i < tokens.end; ++i) {
      prefetches.Add(d_y()[route_.Slot(i)], patch.units);
      prefetches.Add(Recorded(io_.record, i), kRecordPlanes, patch.units);
    }
    for (Index i = tokens.begin; i < tokens.end && patch.units.begin == 0; ++i) {
      prefetches.Add(sums_.InputOf(i));
      prefetches.Add(sums_.OutputBefore(i));
    }
  }

  void ToInputs(Worker& worker, Range tokens) const {
    const Grid grid = Spread(worker, tokens.size(), inputs);
    worker.ForEach(grid.size(), [&](Index task) {
      const auto [part_rows, columns] = grid[task];
      PrefetchQueue prefetches;
      for (Index i = part_rows.begin; i < part_rows.end; ++i)
        prefetches.Add(d_x()[route_.Slot(tokens.begin + i)], columns);
      Multiply(work_.d_gates, kernels_.input, work_.d_x, part_rows, columns, &prefetches);
      for (Index i = part_rows.begin; i < part_rows.end; ++i) {
        d_x()[route_.Slot(tokens.begin + i)].Copy(work_.d_x[i], columns);
      }
    });
  }

  const Cell cell_;
  const Gradients io_;
  const Kernels& kernels_;
  const Workspace work_;
  const Sums sums_;
};

}  // namespace seqkit
