// The outputs of causal_conv. XLA's gradient of that takes many passes over memory, and this one.
#include "core/passes.h"
#include "core/sequences.h"
#include "core/total.h"

namespace seqkit {
namespace {

struct Shape {
  Index rows, time, segments, channels, window, cores;

  Index slots() const { return rows * time; }
};

// The arguments, in the order of seqkit/ops/convolution/native.py.
class Call : protected Shape {
 public:
  double work() const { return 8.0 * sequences_.tokens() * channels * window; }

 protected:
  Call(const Shape& shape, Arrays& arrays)
      : Shape(shape),
        ids_(arrays.Next<std::int32_t>(slots(), kRequired)),
        sequences_(ids_, rows, time, segments),
        reach_(arrays.Next<std::int32_t>(slots(), kRequired)),
        x_(Next(arrays, slots(), kRequired)),
        kernel_(Next(arrays, window, kRequired)),
        initial_(Next(arrays, segments * (window - 1), kOptional)) {}

  Matrix<float> Next(Arrays& arrays, Index count, Need need) const {
    return {arrays.Next<float>(count * channels, need), channels};
  }

  // The row that a real slot reads at a distance, among `steps` or `before` its sequence.
  Row<float> Behind(Matrix<float> steps, Matrix<float> before, Index slot, Index distance) const {
    const Index id = ids_[slot], step = slot - distance - sequences_[id].begin;
    if (distance > reach_[slot]) return {};
    return step >= 0 ? steps[slot - distance] : before[(id + 1) * (window - 1) + step];
  }

  Index Tap(Index distance) const { return window - 1 - distance; }

  // to += a * b, unless one of them is missing.
  static void AddProduct(Row<float> to, Row<float> a, Row<float> b) {
    if (!to.data || !a.data || !b.data) return;
    ForVectors({0, to.width}, [&](auto c) { to.Set(c, MultiplyAdd(a[c], b[c], to[c])); });
  }

  const std::int32_t* ids_;
  const Sequences sequences_;
  const std::int32_t* reach_;  // How far back each step may look.
  const Matrix<float> x_, kernel_, initial_;
};

class Forward : public Call {
 public:
  Forward(const Shape& shape, Arrays& arrays, Arena&)
      : Call(shape, arrays), y_(Next(arrays, slots(), kRequired)) {}

  void Run(Worker& worker) const {
    worker.ForMany(slots(), [&](Index slot) {
      y_[slot].Clear();
      for (Index d = 0; d < window && sequences_.IsReal(slot); ++d) {
        AddProduct(y_[slot], Behind(x_, initial_, slot, d), kernel_[Tap(d)]);
      }
    });
  }

 private:
  const Matrix<float> y_;
};

class Backward : public Call {
 public:
  Backward(const Shape& shape, Arrays& arrays, Arena& arena)
      : Call(shape, arrays),
        d_y_(Next(arrays, slots(), kOptional)),
        d_x_(Next(arrays, slots(), kOptional)),
        d_kernel_(arena, Next(arrays, window, kOptional).data, window, channels, parts()),
        d_initial_(Next(arrays, segments * (window - 1), kOptional)) {}

  void Run(Worker& worker) const {
    d_kernel_.Clear(worker);
    worker.ForEach(parts(), [&](Index part) {
      const Range own = Range{0, slots()}.Part(part, parts());
      for (Index slot = own.begin; slot < own.end; ++slot) Step(slot, d_kernel_[part]);
    });
    d_kernel_.Finish(worker);
    worker.ForMany(d_initial_.data ? segments : 0, [&](Index id) {
      for (Index i = 0; i < window - 1; ++i) d_initial_[id * (window - 1) + i].Clear();
      const Range early = sequences_[id].Below(sequences_[id].begin + window - 1);
      for (Index slot = early.begin; slot < early.end; ++slot) {
        for (Index d = 1; d < window; ++d) {
          AddProduct(Behind({}, d_initial_, slot, d), d_y_[slot], kernel_[Tap(d)]);
        }
      }
    });
  }

 private:
  Index parts() const { return std::clamp<Index>(slots() / 32, 1, 4 * cores); }

  void Step(Index slot, Matrix<float> d_kernel) const {
    d_x_[slot].Clear();
    for (Index d = 0; d < window && sequences_.IsReal(slot); ++d) {
      AddProduct(d_kernel[Tap(d)], Behind(x_, initial_, slot, d), d_y_[slot]);
      if (slot + d >= sequences_[ids_[slot]].end) continue;
      AddProduct(Behind(d_x_, {}, slot + d, d), d_y_[slot + d], kernel_[Tap(d)]);
    }
  }

  const Matrix<float> d_y_, d_x_;
  const Total d_kernel_;
  const Matrix<float> d_initial_;
};

Shape ShapeOf(Attributes attributes) {
  const auto shape = attributes.As<Shape>();
  Require(shape.cores && shape.window);
  return shape;
}

}  // namespace

const int operation::kInterface = 1;

std::size_t operation::WorkspaceBytes(Attributes attributes, bool backward) {
  return (backward ? BytesFor<Backward, Shape> : BytesFor<Forward, Shape>)(ShapeOf(attributes));
}

void operation::Run(Attributes attributes, bool backward, Arrays& arrays,
                    const Resources& resources) {
  (backward ? RunPass<Backward, Shape>
            : RunPass<Forward, Shape>)(ShapeOf(attributes), arrays, resources);
}

}  // namespace seqkit
