// The outputs of causal_conv. The gradient takes one pass over memory, where XLA's takes many.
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
        silu_bias_(Next(arrays, 1, kOptional)),
        initial_(Next(arrays, segments * (window - 1), kOptional)) {}

  Matrix<float> Next(Arrays& arrays, Index count, Need need) const {
    return {arrays.Next<float>(count * channels, need), channels};
  }

  // The row `distance` steps before a real slot: from `steps`, or from the initial state `before`
  // if that is before the sequence's start. It is empty if the slot may not look so far back.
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

  // A real slot's output, before any activation.
  void Convolve(Row<float> to, Index slot) const {
    to.Copy(silu_bias_[0]);
    for (Index d = 0; d < window; ++d)
      AddProduct(to, Behind(x_, initial_, slot, d), kernel_[Tap(d)]);
  }

  // Unlike Sigmoid, this keeps its relative precision where the result is near zero.
  static Vec Logistic(Vec z) { return 1.0f / (1.0f + Exp(-z)); }

  const std::int32_t* ids_;
  const Sequences sequences_;
  const std::int32_t* reach_;  // How far back each step may look.
  const Matrix<float> x_, kernel_, silu_bias_, initial_;
};

class Forward : public Call {
 public:
  Forward(const Shape& shape, Arrays& arrays, Arena&)
      : Call(shape, arrays), y_(Next(arrays, slots(), kRequired)) {}

  void Run(Worker& worker) const {
    worker.ForMany(slots(), [&](Index slot) {
      const Row<float> y = y_[slot];
      if (!sequences_.IsReal(slot)) return y.Clear();
      Convolve(y, slot);
      if (silu_bias_.data)
        ForVectors({0, channels}, [&](auto c) { y.Set(c, y[c] * Logistic(y[c])); });
    });
  }

 private:
  const Matrix<float> y_;
};

class Backward : public Call {
 public:
  Backward(const Shape& shape, Arrays& arrays, Arena& arena)
      : Call(shape, arrays),
        d_y_(Next(arrays, slots(), kRequired)),
        d_x_(Next(arrays, slots(), kOptional)),
        d_kernel_(arena, Next(arrays, window, kOptional).data, window, channels, parts()),
        d_bias_(arena, Next(arrays, 1, kOptional).data, 1, channels, parts()),
        d_initial_(Next(arrays, segments * (window - 1), kOptional)),
        scratch_(arena.Take<float>(cores, channels)) {}

  void Run(Worker& worker) const {
    d_kernel_.Clear(worker), d_bias_.Clear(worker);
    worker.ForMany(segments * (window - 1), [&](Index i) { d_initial_[i].Clear(); });
    worker.ForEach(parts(), [&](Index part) { PullBack(part, scratch_[worker.index()]); });
    d_kernel_.Finish(worker), d_bias_.Finish(worker);
  }

 private:
  Index parts() const { return std::clamp<Index>(slots() / 64, 1, 4 * cores); }

  // Each part writes the gradients of a range of slots, and of the initial states of the sequences
  // that begin in that range. The next window - 1 slots contribute to those gradients too.
  void PullBack(Index part, Row<float> d) const {
    const Range range = Range{0, slots()}.Part(part, parts());
    for (Index slot = range.begin; slot < std::min(range.end + window - 1, slots()); ++slot) {
      if (slot < range.end) d_x_[slot].Clear();
      if (!sequences_.IsReal(slot)) continue;
      GradientAt(d, slot);
      if (slot < range.end) d_bias_[part][0].Add(d);
      for (Index distance = 0; distance < window; ++distance) {
        const Index tap = Tap(distance),
                    to = std::max(slot - distance, sequences_[ids_[slot]].begin);
        if (slot < range.end)
          AddProduct(d_kernel_[part][tap], Behind(x_, initial_, slot, distance), d);
        if (to < range.begin || to >= range.end) continue;
        AddProduct(Behind(d_x_, d_initial_, slot, distance), d, kernel_[tap]);
      }
    }
  }

  // The gradient of a slot's output, before any activation.
  void GradientAt(Row<float> d, Index slot) const {
    const Row<float> d_y = d_y_[slot];
    if (!silu_bias_.data) return d.Copy(d_y);
    Convolve(d, slot);
    ForVectors({0, channels}, [&](auto c) {
      const Vec z = d[c], gate = Logistic(z);
      d.Set(c, d_y[c] * gate * (1.0f + z * (1.0f - gate)));
    });
  }

  const Matrix<float> d_y_, d_x_;
  const Total d_kernel_, d_bias_;
  const Matrix<float> d_initial_, scratch_;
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
  (backward ? RunPass<Backward, Shape> : RunPass<Forward, Shape>)(ShapeOf(attributes), arrays,
                                                                  resources);
}

}  // namespace seqkit
