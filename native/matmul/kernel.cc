// matmul by a layer's weights, in float32, bfloat16, 8 bits or 4 bits. There is no separate
// backward pass: each gradient is another product, with an operand transposed.
//
// The arrays are x, each matrix (a quantised one as its values and its scales), and each result.
#include "core/standby.h"
#include "matmul/blocked.h"
#include "matmul/streamed.h"

namespace seqkit {
namespace {

template <class T>
struct Tag {
  using Pass = T;
};

// Calls use(tag), with the class of the pass that runs this shape.
template <class Use>
auto WithPass(const Shape& shape, Use use) {
  const Index bits = shape.weight_bits;
  Require(shape.inputs && shape.cores && shape.matrices && shape.matrices <= kMostMatrices);
  Require(bits == 32 || bits == 16 || bits == 8 || bits == 4);
  if (shape.blocked) return shape.half ? use(Tag<Blocked<Bfloat>>()) : use(Tag<Blocked<float>>());
  if (bits == 32) return use(Tag<Streamed<32>>());
  if (bits == 16) return use(Tag<Streamed<16>>());
  return bits == 8 ? use(Tag<Streamed<8>>()) : use(Tag<Streamed<4>>());
}

}  // namespace

const int operation::kInterface = 2;

std::size_t operation::WorkspaceBytes(Attributes attributes, bool) {
  const auto shape = attributes.As<Shape>();
  return WithPass(shape, [&](auto tag) { return BytesFor<typename decltype(tag)::Pass>(shape); });
}

void operation::Run(Attributes attributes, bool backward, Arrays& arrays,
                    const Resources& resources) {
  const auto shape = attributes.As<Shape>();
  Require(!backward);
  WithPass(shape, [&](auto tag) {
    using Pass = typename decltype(tag)::Pass;
    // After a large product, XLA's own operations need the threads.
    if (shape.blocked) return RunPass<Pass>(shape, arrays, resources);
    Arena arena(resources.workspace);
    const auto pass = std::make_shared<const Pass>(shape, arrays, arena);
    const Index most = std::min<Index>(resources.threads, shape.cores);
    Standby::Run(pass, WorkersFor(pass->work(), most), resources);
  });
}

}  // namespace seqkit
