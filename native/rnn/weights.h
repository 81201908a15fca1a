// Accumulates the weight gradients along a route, one block of tokens at a time.
#pragma once

#include "rnn/sweep.h"

namespace seqkit {

template <class Cell, class Real>
class WeightSums : public Sweep {
  using Factor = FactorFor<Real>;
  static constexpr int kGates = Cell::kGates;
  static constexpr Index kStrip = 4 * kPanel;  // The columns that one task adds to.

 public:
  // The plane of `d_gates` at which the recurrent projection's gradient begins. It is the same as
  // the input projection's, unless r scales a part of the recurrent projection.
  static constexpr int kRecurrent = Cell::kResetsAfter ? kGates : 0;
  // The number of gates whose matmul reads h directly.
  static constexpr int kDirect = Cell::kResetsFirst ? 2 : kGates;

  struct Workspace {
    Workspace(const Sizes& sizes, Index route, Arena& arena) {
      const Index width = kGates * sizes.hidden;
      x = Panels<Factor>::Take(arena, sizes.most_tokens, sizes.inputs);
      h = Panels<Factor>::Take(arena, sizes.most_tokens, sizes.hidden);
      if (Cell::kResetsFirst) reset = Panels<Factor>::Take(arena, sizes.most_tokens, sizes.hidden);
      if (route == 0) return;
      partial = {arena.Take<float>(sizes.inputs * width), arena.Take<float>(sizes.hidden * width),
                 arena.Take<float>(width), arena.Take<float>(sizes.hidden)};
    }

    Panels<Factor> x, h, reset;  // The left operands of the forward pass's matmuls.
    Weights<float> partial{};    // Null for the first route, which uses the caller's arrays.
  };

  WeightSums(const Layer& layer, const Route& route, const Gradients& io, const Workspace& work)
      : Sweep(layer, route), io_(io), work_(work) {}

  Weights<float> totals() const { return work_.partial.bias ? work_.partial : io_.d_weights; }

  static void Clear(Worker& worker, const Shape& shape, Weights<float> weights) {
    worker.ForMany(RowsOf(shape), [&](Index i) { RowOf(shape, weights, i).Clear(); });
  }

  void AddTo(Worker& worker, Weights<float> weights) const {
    worker.ForMany(RowsOf(*this),
                   [&](Index i) { RowOf(*this, weights, i).Add(RowOf(*this, totals(), i)); });
  }

  void Add(Worker& worker, Range tokens, Matrix<Factor> d_gates) const {
    worker.ForMany(DivideUp(tokens.size(), kPanel), [&](Index i) {
      GatherFactors(tokens, Range{i * kPanel, (i + 1) * kPanel}.Below(tokens.size()));
    });
    const Index strips = DivideUp(hidden, kStrip), team = worker.team_size();
    const Index parts = team == 1 ? 1 : DivideUp(2 * team, kGates * strips);
    worker.ForEach(kGates * strips * parts, [&](Index task) {
      const Index gate = task / parts / strips, first = task / parts % strips * kStrip;
      AddStrip(d_gates, tokens.size(), gate, Range{first, first + kStrip}.Below(hidden),
               task % parts, parts);
    });
  }

  Row<const Real> InputOf(Index token) const {
    return Matrix<const Real>{static_cast<const Real*>(layer_.x), inputs}[route_.Slot(token)];
  }

  // Empty at the start of a run.
  Row<const Real> OutputBefore(Index token) const {
    const Token& at = route_.tokens[token];
    const Index slot = at.first ? -1 : at.slot + (layer_.reverse ? 1 : -1);
    return ByHidden(static_cast<const Real*>(io_.y))[slot];
  }

 private:
  // The state that entered a step: a row of the outputs, or else of the initial states.
  struct Entering {
    Row<const Real> output;
    Row<const float> initial;

    Vec operator[](Index u) const { return output.data ? output[u] : initial[u]; }
  };

  // The rows of all four arrays, one after another.
  static Index RowsOf(const Shape& shape) { return shape.inputs + shape.hidden + 2; }
  static Row<float> RowOf(const Shape& shape, Weights<float> weights, Index i) {
    const Index width = kGates * shape.hidden, last = RowsOf(shape) - 1;
    if (i < shape.inputs) return Matrix<float>{weights.input_kernel, width}[i];
    if (i < last - 1) return Matrix<float>{weights.recurrent_kernel, width}[i - shape.inputs];
    if (i < last) return Matrix<float>{weights.bias, width}[0];
    return Matrix<float>{weights.recurrent_bias, shape.hidden}[0];
  }

  void GatherFactors(Range tokens, Range span) const {
    const auto fill = [&](Panels<Factor> to, Index width, auto row_of) {
      to.WithDepth(tokens.size()).Fill(span, {0, width}, [&](Index i) {
        return row_of(tokens.begin + i);
      });
    };
    fill(work_.x, inputs, [&](Index i) { return InputOf(i); });
    fill(work_.h, hidden, [&](Index i) {
      return Entering{OutputBefore(i), ByHidden(layer_.initial.h)[route_.tokens[i].load]};
    });
    if (Cell::kResetsFirst)
      fill(work_.reset, hidden, [&](Index i) { return Recorded(io_.record, i)[3]; });
  }

  // Accumulates some columns of one gate, for part `part` of `parts` of the weights' rows.
  void AddStrip(Matrix<Factor> d_gates, Index tokens, Index gate, Range span, Index part,
                Index parts) const {
    alignas(kLine) float pairs[(kBlockTokens / 2 + 1) * kStrip];
    Panels<Factor> strip{pairs, tokens, (DivideUp(tokens, 2) | 1) * kPanel};
    const Range columns{0, span.size()};
    const auto in_strip = [&](auto matrix) { return matrix.Columns(span.begin, span.size()); };

    const auto load = [&](Index at, Matrix<float> bias) {
      const Matrix<Factor> from = in_strip(Plane(d_gates, at));
      // Floats are read in place. bfloat16s must first be packed in pairs along the tokens.
      if constexpr (kPerWord<Factor> == 1) {
        strip = {from.data, tokens, kPanel, from.stride};
      } else {
        strip.Fill({0, tokens}, columns, [&](Index i) { return from[i]; });
      }
      if (part > 0 || !bias.data) return;
      const Row<float> to = in_strip(bias)[0];
      Vec sums[kStrip / kLanes] = {};
      for (Index i = 0; i < tokens; ++i) {
#pragma GCC unroll 16
        for (Index v = 0; v < kStrip / kLanes; ++v) sums[v] += from[i][v * kLanes];
      }
      for (Index u = 0; u < span.size(); u += kLanes) to.Set(u, to[u] + sums[u / kLanes]);
    };
    const auto multiply = [&](Panels<Factor> factor, Index height, float* kernel) {
      const Matrix<float> out = in_strip(Gate(*this, kernel, gate, kGates));
      const Range mine = Range{0, height}.Part(part, parts, kPanel);
      for (Index row = mine.begin; row < mine.end; row += kPanel) {
        const Range in_panel = Range{0, kPanel}.Below(mine.end - row);
        Multiply(factor.Transposed(row), strip, out.From(row), in_panel, columns, nullptr,
                 /*add=*/true);
      }
    };

    const Weights<float> to = totals();
    load(gate, Gate(*this, to.bias, gate, kGates));
    multiply(work_.x, inputs, to.input_kernel);
    if (kRecurrent && gate == 2) load(kRecurrent + gate, ByHidden(to.recurrent_bias));
    multiply(gate < kDirect ? work_.h : work_.reset, hidden, to.recurrent_kernel);
  }

  const Gradients io_;
  const Workspace work_;
};

}  // namespace seqkit
