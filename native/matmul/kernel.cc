// matmul of a few rows by a layer's weights. There is no backward pass: XLA computes the gradients.
#include "core/passes.h"
#include "core/thin.h"
#include "core/total.h"

namespace seqkit {
namespace {

struct Shape {
  Index rows, inputs, outputs;
  Index half;        // Whether the weights are bfloat16. All else is float32.
  Index transposed;  // Whether they are [outputs, inputs], as an output head's are.
  Index cores;
};

// The arrays are in the order of seqkit/ops/matmul/native.py.
template <class Real>
class Matmul : Shape {
 public:
  Matmul(const Shape& shape, Arrays& arrays, Arena& arena)
      : Shape(shape),
        x_{arrays.Next<float>(rows * inputs, kRequired), inputs},
        weights_{arrays.Next<const Real>(inputs * outputs, kRequired),
                 transposed ? inputs : outputs},
        y_(arena, arrays.Next<float>(rows * outputs, kRequired), rows, outputs, slices()) {}

  // This is memory-bound: loading a weight is counted as 16 multiplications.
  double work() const { return (rows + 16.0) * inputs * outputs; }

  void Run(Worker& worker) const {
    const Index parts =
        transposed ? 4 * worker.team_size() : DivideUp(worker.team_size(), slices());
    worker.ForEach(slices() * parts, [&](Index i) {
      const Range columns = Range{0, outputs}.Part(i % parts, parts, 2 * kPanel);
      if (transposed) return MultiplyThinTransposed(x_, weights_, y_[0], {0, rows}, columns);
      const Range slice = Range{0, inputs}.Part(i / parts, slices());
      MultiplyThin(x_.Columns(slice.begin, slice.size()), weights_.From(slice.begin), y_[i / parts],
                   {0, rows}, columns);
    });
    y_.Finish(worker);
  }

 private:
  // Contiguous memory is read fastest, so each task takes whole rows of the weights where it can.
  Index slices() const { return transposed || inputs < 256 ? 1 : 4; }

  const Matrix<float> x_;
  const Matrix<const Real> weights_;
  const Total y_;
};

}  // namespace

const int operation::kInterface = 1;

std::size_t operation::WorkspaceBytes(Attributes attributes, bool) {
  return BytesFor<Matmul<float>>(attributes.As<Shape>());
}

void operation::Run(Attributes attributes, bool backward, Arrays& arrays,
                    const Resources& resources) {
  const auto shape = attributes.As<Shape>();
  Require(!backward && shape.inputs);
  (shape.half ? RunPass<Matmul<Bfloat>, Shape> : RunPass<Matmul<float>, Shape>)(shape, arrays,
                                                                                resources);
}

}  // namespace seqkit
