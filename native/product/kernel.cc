// A few rows times a layer's weights. The gradients are left to XLA, so it has no backward pass.
#include "core/passes.h"
#include "core/thin.h"

namespace seqkit {
namespace {

struct Shape {
  Index rows, inputs, outputs;
  Index half;        // Whether the weights are bfloat16. All else is float32.
  Index transposed;  // Whether they are [outputs, inputs], as an output head's are.
  Index cores;
};

// The arrays are in the order of seqkit/ops/product/native.py.
template <class Real>
class Product : Shape {
 public:
  Product(const Shape& shape, Arrays& arrays, Arena&)
      : Shape(shape),
        x_{arrays.Next<float>(rows * inputs, kRequired), inputs},
        weights_{arrays.Next<const Real>(inputs * outputs, kRequired), transposed ? inputs : outputs},
        y_{arrays.Next<float>(rows * outputs, kRequired), outputs} {}

  // Waiting for a weight takes as long as many multiplications.
  double work() const { return (rows + 16.0) * inputs * outputs; }

  void Run(Worker& worker) const {
    // Each takes a part of every row of the weights, which must be long to be read fast.
    const Index parts = worker.team_size() * (transposed ? 4 : 1);
    worker.ForEach(parts, [&](Index i) {
      const Range own = Range{0, outputs}.Part(i, parts, 2 * kPanel);
      (transposed ? MultiplyThinTransposed<Real> : MultiplyThin<Real>)(x_, weights_, y_, {0, rows}, own);
    });
  }

 private:
  const Matrix<float> x_;
  const Matrix<const Real> weights_;
  const Matrix<float> y_;
};

}  // namespace

const int operation::kInterface = 1;

std::size_t operation::WorkspaceBytes(Attributes, bool) { return 0; }

void operation::Run(Attributes attributes, bool backward, Arrays& arrays,
                    const Resources& resources) {
  const auto shape = attributes.As<Shape>();
  Require(!backward && shape.inputs);
  (shape.half ? RunPass<Product<Bfloat>, Shape>
              : RunPass<Product<float>, Shape>)(shape, arrays, resources);
}

}  // namespace seqkit
