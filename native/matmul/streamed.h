// The pass for a few rows, as in decoding. It is limited by memory bandwidth, so it reads the
// weights once and in place. It takes several matrices that share x, since each call has a cost.
#pragma once

#include <numeric>

#include "core/thin.h"
#include "core/total.h"
#include "matmul/quantized.h"

namespace seqkit {

template <int kBits>
class Streamed : Shape {
  static constexpr bool kQuantized = kBits <= 8;

 public:
  Streamed(const Shape& shape, Arrays& arrays, Arena& arena)
      : Shape(shape), x_{arrays.Next<float>(rows * inputs, kRequired), inputs} {
    Require(x_bits == 32 && !x_transposed && (transposed || !kQuantized));
    for (Index m = 0; m < matrices; ++m) {
      weights_[m] = transposed ? NextMatrix<kBits>(arrays, outputs[m], inputs)
                               : NextMatrix<kBits>(arrays, inputs, outputs[m]);
    }
    y_.reserve(matrices);
    for (Index m = 0; m < matrices; ++m) {
      float* y = arrays.Next<float>(rows * outputs[m], kRequired);
      y_.emplace_back(arena, y, rows, outputs[m], slices());
    }
    if constexpr (kQuantized) prepared_ = arena.Take<float>(rows, PreparedFloats<kBits>(inputs));
  }

  // Loading a weight is counted as 16 multiplications.
  double work() const { return (rows + 16.0) * bytes() * 8 / kBits; }

  void Run(Worker& worker) const {
    if (rows == 0) return;
    if constexpr (kQuantized) {
      worker.ForEach(rows, [&](Index row) { Prepare<kBits>(x_[row], prepared_[row].data); });
    }
    // Each task starts new streams, so a worker gets several only if they are long.
    const Index each = std::clamp<double>(bytes() / worker.team_size() / (1 << 18), 1, 16);
    const Index parts =
        transposed ? each * worker.team_size() : DivideUp(worker.team_size(), slices());
    // The matrices alternate, so that each worker's share of the tasks is equally large.
    worker.ForEach(slices() * parts * matrices, [&](Index task) {
      const Index m = task % matrices, i = task / matrices;
      Multiply(m, i / parts,
               Range{0, outputs[m]}.Part(i % parts, parts, transposed ? kPanel : 2 * kPanel));
    });
    for (const Total& y : y_) y.Finish(worker);
  }

 private:
  double bytes() const {
    return inputs * std::accumulate(outputs, outputs + matrices, 0.0) * kBits / 8;
  }

  // Contiguous memory is read fastest, so each task takes whole rows of the weights where it can.
  Index slices() const { return transposed || inputs < 256 ? 1 : 4; }

  void Multiply(Index m, Index slice, Range columns) const {
    const Matrix<float> y = y_[m][slice];
    if constexpr (kQuantized) {
      MultiplyQuantized(prepared_, weights_[m], y, rows, columns);
    } else if (transposed) {
      MultiplyThinTransposed(x_, weights_[m], y, {0, rows}, columns);
    } else {
      const Range k = Range{0, inputs}.Part(slice, slices());
      MultiplyThin</*kSpread=*/true>(x_.Columns(k.begin, k.size()), weights_[m].From(k.begin), y,
                                     {0, rows}, columns);
    }
  }

  const Matrix<float> x_;
  Matrix<float> prepared_;
  Stored<kBits> weights_[kMostMatrices] = {};
  std::vector<Total> y_;
};

}  // namespace seqkit
