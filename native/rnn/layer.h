// The arguments of one call of the kernel: a recurrent layer over a batch, forward or backward.
#pragma once

#include "core/operation.h"

namespace seqkit {

enum class CellKind : Index { kLstm, kGru, kGruResetFirst };

// A call's attributes, which determine how much workspace a pass needs.
struct Shape {
  CellKind cell;
  Index half;  // Whether x, y and their gradients are bfloat16. All else is float32.
  Index rows, time, segments, inputs, hidden;
  Index cores;  // To plan for. The result is bitwise independent of how many threads actually run.
  Index reverse;
  Index replace;  // Whether a GRU's z is the fraction of the state to replace, not to keep.

  Index slots() const { return rows * time; }
  Index gates() const { return cell == CellKind::kLstm ? 4 : 3; }
};

// The residuals that the forward pass records for each token, in multiples of `hidden`.
inline constexpr Index kRecordPlanes = 5;

// A cell's weights, laid out as in Python, or their gradients.
template <class Float>
struct Weights {
  Float* input_kernel;
  Float* recurrent_kernel;
  Float* bias;
  Float* recurrent_bias;
};

// A state for each sequence, [segments, hidden]. Only an LSTM has a `c`.
template <class Float>
struct States {
  Float* h;
  Float* c;
};

// The arguments of dynamic_rnn. Here and below, a null array reads as zeros and is not written.
struct Layer : Shape {
  const std::int32_t* ids;
  const std::uint8_t* reset;
  const std::uint8_t* done;
  const void* x;
  Weights<const float> weights;
  States<const float> initial;
};

struct Outputs {
  void* y;
  States<float> final;
  float* record;  // [slots, kRecordPlanes * hidden]
};

struct Gradients {
  const void* y;
  const float* record;
  const void* d_y;
  States<const float> d_final;
  void* d_x;
  Weights<float> d_weights;
  States<float> d_initial;
};

std::size_t WorkspaceBytes(const Shape& shape, bool backward);
void Forward(const Layer& layer, const Outputs& outputs, const Resources& resources);
void Backward(const Layer& layer, const Gradients& gradients, const Resources& resources);

}  // namespace seqkit
