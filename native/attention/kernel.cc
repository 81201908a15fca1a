// Softmax attention, between two batches or from a KV cache.
#include "attention/backward.h"
#include "attention/forward.h"

namespace seqkit {
namespace {

Shape ShapeOf(Attributes attributes) {
  const auto shape = attributes.As<Shape>();
  Require(shape.cores && shape.heads && shape.key_heads && shape.key_size && shape.value_size);
  Require(shape.heads % shape.key_heads == 0);
  return shape;
}

}  // namespace

const int operation::kInterface = 2;

std::size_t operation::WorkspaceBytes(Attributes attributes, bool backward) {
  return (backward ? BytesFor<Backward, Shape> : BytesFor<Forward, Shape>)(ShapeOf(attributes));
}

void operation::Run(Attributes attributes, bool backward, Arrays& arrays,
                    const Resources& resources) {
  (backward ? RunPass<Backward, Shape> : RunPass<Forward, Shape>)(ShapeOf(attributes), arrays,
                                                                  resources);
}

}  // namespace seqkit
