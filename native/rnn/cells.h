// The cells' equations and their derivatives, for one SIMD vector of hidden units.
//
// `x` and `h` hold each gate's input projection and recurrent projection, including biases. A
// cell's *memory* is the part of the state that it reads elementwise: an LSTM's c, or a GRU's h.
#pragma once

#include "core/simd.h"
#include "rnn/layer.h"

namespace seqkit {

struct State {
  Vec h, memory;
};

using Record = Vec[kRecordPlanes];

struct Lstm {
  static constexpr int kGates = 4;
  static constexpr bool kIsLstm = true, kResetsFirst = false, kResetsAfter = false;

  explicit Lstm(bool /*replace*/) {}

  State Step(const Vec* x, const Vec* h, Vec before, Record& record) const {
    const Vec i = Sigmoid(x[0] + h[0]), f = Sigmoid(x[1] + h[1]);
    const Vec g = Tanh(x[2] + h[2]), o = Sigmoid(x[3] + h[3]);
    const Vec c = f * before + i * g;
    record[0] = i, record[1] = f, record[2] = g, record[3] = o, record[4] = before;
    return {o * Tanh(c), c};
  }

  // Writes the gradients of the gates' pre-activations, and returns that of the previous memory.
  Vec PullBack(const Record& record, State d, Vec* d_x) const {
    const auto& [i, f, g, o, before] = record;
    const Vec tanh_c = Tanh(f * before + i * g);
    const Vec d_c = d.memory + d.h * o * (1.0f - tanh_c * tanh_c);
    d_x[0] = d_c * g * (i * (1.0f - i));
    d_x[1] = d_c * before * (f * (1.0f - f));
    d_x[2] = d_c * i * (1.0f - g * g);
    d_x[3] = d.h * tanh_c * (o * (1.0f - o));
    return d_c * f;
  }
};

// With kFirst, the reset gate r is applied before the candidate's matmul, so a step has two matmuls
// in sequence.
template <bool kFirst>
struct Gru {
  static constexpr int kGates = 3;
  static constexpr bool kIsLstm = false, kResetsFirst = kFirst, kResetsAfter = !kFirst;

  explicit Gru(bool replace) : sign(replace ? -1 : 1) {}

  float sign;  // -1 converts z from the fraction to replace into the fraction to keep.

  State Step(const Vec* x, const Vec* h, Vec before, Record& record) const {
    const Vec r = Sigmoid(x[0] + h[0]), z = Sigmoid(sign * (x[1] + h[1]));
    const Vec n = Tanh(x[2] + (kFirst ? h[2] : r * h[2]));
    const Vec after = z * before + (1.0f - z) * n;
    record[0] = r, record[1] = z, record[2] = n, record[4] = before;
    record[3] = kFirst ? r * before : h[2];
    return {after, after};
  }

  // If r is applied first, its gradient is computed later, after the candidate's matmul.
  Vec PullBack(const Record& record, State d, Vec* d_x) const {
    const auto& [r, z, n, h_n, before] = record;
    const Vec d_h = d.h + d.memory;
    d_x[2] = d_h * (1.0f - z) * (1.0f - n * n);
    d_x[1] = d_h * (before - n) * (sign * z * (1.0f - z));
    d_x[0] = kFirst ? Vec{} : d_x[2] * h_n * (r * (1.0f - r));
    return d_h * z;
  }
};

}  // namespace seqkit
