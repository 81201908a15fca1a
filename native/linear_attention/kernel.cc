// The entry points of the linear_attention kernel.
#include "linear_attention/backward.h"
#include "linear_attention/forward.h"

namespace seqkit {
namespace {

Shape ShapeOf(Attributes attributes) {
  const auto shape = attributes.As<Shape>();
  Require(shape.cores && shape.heads && shape.key_heads && shape.key_size && shape.value_size);
  Require(shape.heads % shape.key_heads == 0 && shape.delta <= 1);
  Require(shape.decays <= 1 || shape.decays == shape.key_size);
  return shape;
}

}  // namespace

const int operation::kInterface = 1;

std::size_t operation::WorkspaceBytes(Attributes attributes, bool backward) {
  return (backward ? BytesFor<Backward, Shape> : BytesFor<Forward, Shape>)(ShapeOf(attributes));
}

void operation::Run(Attributes attributes, bool backward, Arrays& arrays,
                    const Resources& resources) {
  (backward ? RunPass<Backward, Shape> : RunPass<Forward, Shape>)(ShapeOf(attributes), arrays,
                                                                  resources);
}

}  // namespace seqkit
