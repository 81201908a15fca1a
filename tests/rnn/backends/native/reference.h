// A layer as a plain loop over the slots, in double precision. It shares no code with the kernel.
#pragma once

#include <cmath>
#include <vector>

#include "rnn/layer.h"

namespace seqkit::test {

using Doubles = std::vector<double>;

// The differentiable arguments and the results. An empty one stands for zeros.
enum Input { kX, kInputKernel, kRecurrentKernel, kBias, kRecurrentBias, kH, kC, kInputs };
enum Output { kY, kFinalH, kFinalC, kOutputs };

inline double At(const Doubles& array, Index i) { return array.empty() ? 0 : array[i]; }
inline double Logistic(double x) { return 1 / (1 + std::exp(-x)); }

inline void Step(const Layer& layer, const std::vector<Doubles>& in, Index slot, Doubles& h,
                 Doubles& c) {
  const Index n = layer.hidden, width = layer.gates() * n;
  const auto times = [&](const double* row, Index depth, const Doubles& kernel) {
    Doubles out(width);
    for (Index k = 0; k < depth; ++k) {
      for (Index j = 0; j < width; ++j) out[j] += row[k] * kernel[k * width + j];
    }
    return out;
  };
  Doubles x = times(&in[kX][slot * layer.inputs], layer.inputs, in[kInputKernel]);
  for (Index j = 0; j < width; ++j) x[j] += in[kBias][j];
  const Doubles product = times(h.data(), n, in[kRecurrentKernel]);
  const auto gate = [&](Index g, Index u) { return x[g * n + u] + product[g * n + u]; };

  if (layer.cell == CellKind::kLstm) {
    for (Index u = 0; u < n; ++u) {
      c[u] = Logistic(gate(1, u)) * c[u] + Logistic(gate(0, u)) * std::tanh(gate(2, u));
      h[u] = Logistic(gate(3, u)) * std::tanh(c[u]);
    }
    return;
  }
  Doubles reset(n);
  for (Index u = 0; u < n; ++u) reset[u] = Logistic(gate(0, u)) * h[u];
  const Doubles second = times(reset.data(), n, in[kRecurrentKernel]);
  for (Index u = 0; u < n; ++u) {
    const double after = Logistic(gate(0, u)) * (product[2 * n + u] + At(in[kRecurrentBias], u));
    const double share = layer.cell == CellKind::kGru ? after : second[2 * n + u];
    const double keep = layer.replace ? 1 - Logistic(gate(1, u)) : Logistic(gate(1, u));
    h[u] = keep * h[u] + (1 - keep) * std::tanh(x[2 * n + u] + share);
  }
}

inline std::vector<Doubles> Reference(const Layer& layer, const std::vector<Doubles>& in) {
  const Index n = layer.hidden;
  std::vector<Doubles> out{Doubles(layer.slots() * n), Doubles(layer.segments * n),
                           Doubles(layer.segments * n)};
  for (Index id = 0; id < layer.segments; ++id) {
    Doubles h(n), c(n);
    for (Index u = 0; u < n; ++u) h[u] = At(in[kH], id * n + u), c[u] = At(in[kC], id * n + u);
    for (Index i = 0; i < layer.slots(); ++i) {
      const Index slot = layer.reverse ? layer.slots() - 1 - i : i;
      if (layer.ids[slot] != id) continue;
      if (layer.reset && layer.reset[slot]) h = c = Doubles(n);
      Step(layer, in, slot, h, c);
      std::copy(h.begin(), h.end(), &out[kY][slot * n]);
      if (layer.done && layer.done[slot]) h = c = Doubles(n);
    }
    std::copy(h.begin(), h.end(), &out[kFinalH][id * n]);
    std::copy(c.begin(), c.end(), &out[kFinalC][id * n]);
  }
  return out;
}

}  // namespace seqkit::test
