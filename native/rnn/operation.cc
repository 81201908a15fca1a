// Unpacks a call's arrays, in the order of seqkit/rnn/backends/native/passes.py, and runs a pass.
#include <limits>

#include "rnn/layer.h"

namespace seqkit {
namespace {

Shape ShapeOf(Attributes attributes) {
  const auto shape = attributes.As<Shape>();
  Require(shape.cores > 0 && shape.inputs > 0 && shape.hidden > 0);
  Require(shape.slots() <= std::numeric_limits<std::int32_t>::max());
  return shape;
}

void* NextValues(Arrays& arrays, const Shape& shape, Index width, Need need) {
  return arrays.Next<std::byte>(shape.slots() * width * (shape.half ? 2 : 4), need);
}

template <class Float>
Weights<Float> NextWeights(Arrays& arrays, const Shape& shape, Need need) {
  const Index width = shape.gates() * shape.hidden;
  const Weights<Float> weights{arrays.Next<Float>(shape.inputs * width, need),
                               arrays.Next<Float>(shape.hidden * width, need),
                               arrays.Next<Float>(width, need),
                               arrays.Next<Float>(shape.hidden, kOptional)};
  Require(!weights.input_kernel == !weights.bias && !weights.recurrent_kernel == !weights.bias);
  return weights;
}

template <class Float>
States<Float> NextStates(Arrays& arrays, const Shape& shape) {
  const Index count = shape.segments * shape.hidden;
  return {arrays.Next<Float>(count, kOptional), arrays.Next<Float>(count, kOptional)};
}

}  // namespace

const int operation::kInterface = 2;

std::size_t operation::WorkspaceBytes(Attributes attributes, bool backward) {
  return seqkit::WorkspaceBytes(ShapeOf(attributes), backward);
}

void operation::Run(Attributes attributes, bool backward, Arrays& arrays,
                    const Resources& resources) {
  const Shape shape = ShapeOf(attributes);
  const Layer layer{shape,
                    arrays.Next<std::int32_t>(shape.slots(), kRequired),
                    arrays.Next<std::uint8_t>(shape.slots(), kOptional),
                    arrays.Next<std::uint8_t>(shape.slots(), kOptional),
                    NextValues(arrays, shape, shape.inputs, kRequired),
                    NextWeights<const float>(arrays, shape, kRequired),
                    NextStates<const float>(arrays, shape)};
  const Index recorded = shape.slots() * kRecordPlanes * shape.hidden;
  void* const y = NextValues(arrays, shape, shape.hidden, kRequired);
  if (!backward) {
    const Outputs outputs{y, NextStates<float>(arrays, shape),
                          arrays.Next<float>(recorded, kOptional)};
    return Forward(layer, outputs, resources);
  }
  const Gradients gradients{y,
                            arrays.Next<float>(recorded, kRequired),
                            NextValues(arrays, shape, shape.hidden, kOptional),
                            NextStates<const float>(arrays, shape),
                            NextValues(arrays, shape, shape.inputs, kOptional),
                            NextWeights<float>(arrays, shape, kOptional),
                            NextStates<float>(arrays, shape)};
  Backward(layer, gradients, resources);
}

}  // namespace seqkit
