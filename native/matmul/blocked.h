// The pass for many rows, as in prefill and training. It packs the operands for core/product.h,
// which is also where they are converted, dequantised and transposed.
#pragma once

#include <variant>

#include "core/passes.h"
#include "core/product.h"
#include "matmul/call.h"

namespace seqkit {

// Real is the precision of the operands. The sums are float32.
template <class Real>
class Blocked : Shape {
  using Factor = FactorFor<Real>;
  static constexpr Index kPer = kPerWord<Factor>;
  // A task packs up to kChunk inputs of up to kStrip outputs at a time, and multiplies all its rows
  // by them. A strip is made of whole groups and whole tiles.
  static constexpr Index kChunk = 768 * kPer, kStrip = 192, kGrain = kLanes == 16 ? 64 : kGroup;

 public:
  Blocked(const Shape& shape, Arrays& arrays, Arena& arena) : Shape(shape) {
    Require(matrices == 1 && (x_bits == 32 || x_bits == 16));
    x_ = arrays.Next<const std::byte>(rows * inputs * x_bits / 8, kRequired);
    const Index height = transposed ? outputs[0] : inputs, width = transposed ? inputs : outputs[0];
    if (weight_bits == 32) weights_ = NextMatrix<32>(arrays, height, width);
    if (weight_bits == 16) weights_ = NextMatrix<16>(arrays, height, width);
    if (weight_bits == 8) weights_ = NextMatrix<8>(arrays, height, width);
    if (weight_bits == 4) weights_ = NextMatrix<4>(arrays, height, width);
    y_ = {arrays.Next<float>(rows * outputs[0], kRequired), outputs[0]};
    left_ = in_place() ? Matrix<float>{static_cast<float*>(const_cast<void*>(x_)), inputs / kPer}
                       : arena.Take<float>(rows, DivideUp(inputs, kPer));
    scratch_ = ForEachCore<Scratch>(shape, arena);
  }

  double work() const { return (rows + 16.0) * inputs * outputs[0]; }

  void Run(Worker& worker) const {
    if (rows == 0 || y_.width == 0) return;
    if (!in_place()) x_bits == 32 ? PackLeft<float>(worker) : PackLeft<Bfloat>(worker);
    // Every part of the rows packs the weights again, so rows are split only to occupy the team.
    const Index team = worker.team_size(), wanted = team == 1 ? 1 : 3 * team;
    const Index most = DivideUp(y_.width, rows < 8 * tiles::kRows ? 64 : kStrip);
    const Index strips =
        std::min(RoundUp(std::max(DivideUp(y_.width, kStrip), wanted), team), most);
    const Index parts = std::min(DivideUp(wanted, strips), DivideUp(rows, tiles::kRows));
    worker.ForEach(strips * parts, [&](Index i) {
      const Range some_rows = Range{0, rows}.Part(i / strips, parts, kTileRows);
      const Range columns = Range{0, y_.width}.Part(i % strips, strips, kGrain);
      if (some_rows.size() && columns.size()) Cover(scratch_[worker.index()], some_rows, columns);
    });
  }

 private:
  struct Scratch {
    Scratch(const Shape& shape, Arena& arena) {
      const Index depth = std::min(shape.inputs, kChunk);
      panels = Panels<Factor>::Take(arena, depth, kStrip);
      staged = arena.Take<float>(kPanel, DivideUp(depth, kPer));
    }

    Panels<Factor> panels;
    Matrix<float> staged;  // The words of one panel, before they are transposed.
  };

  bool in_place() const { return !x_transposed && x_bits == 32 / kPer && inputs % kPer == 0; }

  // Copies a row as Factors, with a zero to fill the last word.
  template <class Precision, class From>
  static void CopyWords(float* words, From from) {
    words[DivideUp(from.width, kPer) - 1] = 0;
    const Row<Factor> to{reinterpret_cast<Factor*>(words), from.width};
    ForVectors({0, from.width}, [&](auto i) __attribute__((always_inline)) {
      to.Set(i, kPer == 2 ? from[i] : Rounded<Precision>(from[i]));
    });
  }

  // x is converted only if the instructions need it, and is otherwise exact.
  template <class X>
  void PackLeft(Worker& worker) const {
    const Matrix<const X> x{static_cast<const X*>(x_), x_transposed ? rows : inputs};
    if (!x_transposed) {
      return worker.ForMany(rows, [&](Index row) { CopyWords<float>(left_[row].data, x[row]); });
    }
    const Index strips = DivideUp(rows, kStrip), step = 128 * kPer;
    worker.ForMany(strips * DivideUp(inputs, step), [&](Index i) {
      const Range k = Range{i / strips * step, (i / strips + 1) * step}.Below(inputs);
      const Range some = Range{i % strips * kStrip, (i % strips + 1) * kStrip}.Below(rows);
      const Panels<Factor> panels = scratch_[worker.index()].panels.WithDepth(k.size());
      PackRows<float>(panels, x, k, some);
      for (Index row = 0; row < some.size(); row += kPanel) {
        const Matrix<float> panel{panels.FromColumn(row).words, std::min(kPanel, some.size() - row),
                                  kPanel};
        Transpose(left_.From(some.begin + row).Columns(k.begin / kPer, 0), panel,
                  DivideUp(k.size(), kPer));
      }
    });
  }

  // Packs a block of a matrix that is stored as [inputs, outputs].
  template <class Precision, class From>
  static void PackRows(Panels<Factor> to, From matrix, Range k, Range columns) {
    const From strip = matrix.Columns(columns.begin, columns.size());
    to.template Fill<Precision>({0, k.size()}, {0, columns.size()}, [&](Index i) {
      if (i + 8 < k.size()) strip[k.begin + i + 8].Prefetch();
      return strip[k.begin + i];
    });
  }

  // The same for one that is stored as [outputs, inputs].
  template <class Precision, class From>
  [[gnu::noinline]] static void PackColumns(const Scratch& scratch, From matrix, Range k,
                                            Range columns) {
    const From chunk = matrix.Columns(k.begin, k.size());
    const Index words = DivideUp(k.size(), kPer);
    const Panels<float> to{scratch.panels.words, words, scratch.panels.panel_stride};
    for (Index first = columns.begin; first < columns.end; first += kPanel) {
      const Index count = std::min(kPanel, columns.end - first);
      for (Index i = 0; i < count; ++i) {
        if (first + i + 2 < columns.end) chunk[first + i + 2].Prefetch();
        CopyWords<Precision>(scratch.staged[i].data, chunk[first + i]);
      }
      to.FromColumn(first - columns.begin).FillTransposed(scratch.staged.Columns(0, words), count);
    }
  }

  template <class From>
  void PackRight(const Scratch& scratch, From weights, Range k, Range columns) const {
    // bfloat16 weights need no rounding.
    using Precision = std::conditional_t<std::is_same_v<From, Stored<16>>, float, Real>;
    if (transposed) return PackColumns<Precision>(scratch, weights, k, columns);
    PackRows<Precision>(scratch.panels.WithDepth(k.size()), weights, k, columns);
  }

  void Cover(const Scratch& scratch, Range some_rows, Range columns) const {
    const Index chunks = DivideUp(inputs, kChunk),
                blocks = DivideUp(some_rows.size(), tiles::kRows);
    for (Index chunk = 0; chunk < chunks; ++chunk) {
      const Range k = Range{0, inputs}.Part(chunk, chunks, kGroup);
      std::visit([&](auto weights) { PackRight(scratch, weights, k, columns); }, weights_);
      const Matrix<float> left = left_.Columns(k.begin / kPer, DivideUp(k.size(), kPer));
      for (Index block = 0; block < blocks; ++block) {
        Multiply(left, scratch.panels.WithDepth(k.size()),
                 y_.Columns(columns.begin, columns.size()),
                 some_rows.Part(block, blocks, kTileRows), {0, columns.size()}, nullptr, chunk > 0);
      }
    }
  }

  const void* x_;
  std::variant<Stored<32>, Stored<16>, Stored<8>, Stored<4>> weights_;
  Matrix<float> left_, y_;  // left_ is x as words, [rows, inputs].
  std::vector<Scratch> scratch_;
};

}  // namespace seqkit
