// The memory layouts of a matmul's operands, which are called factors here.
#pragma once

#include <type_traits>

#include "core/matrix.h"

namespace seqkit {

// Factors are floats, or bfloat16 if the CPU has bfloat16 dot products. Either way they are read in
// 32-bit words. A bfloat16 word holds two neighbours along the depth (the contracted axis).
template <class Real>
using FactorFor = std::conditional_t<kHasBfloatProducts, Real, float>;

template <class Factor>
inline constexpr Index kPerWord = 4 / sizeof(Factor);

// A left factor, [rows, depth]. Strides are in words.
struct Left {
  template <class Factor>
  Left(Matrix<Factor> matrix)
      : Left(reinterpret_cast<const float*>(matrix.data), matrix.stride / kPerWord<Factor>, 1) {}
  Left(const float* first, Index between_rows, Index between_words)
      : words(first), row_stride(between_rows), word_stride(between_words) {}

  static Left Transposed(Matrix<float> matrix) { return {matrix.data, 1, matrix.stride}; }

  const float* words;
  Index row_stride, word_stride;
};

// A right factor, [depth, columns], packed in panels of kPanel columns so that a tile reads it
// sequentially.
template <class Factor>
struct Panels {
  float* words = nullptr;
  Index depth = 0;
  Index panel_stride = DivideUp(depth, kPerWord<Factor>) * kPanel;
  Index word_stride = kPanel;

  static Panels Take(Arena& arena, Index depth, Index columns) {
    const Index stride = (DivideUp(depth, kPerWord<Factor>) | 1) * kPanel;
    return {arena.Take<float>(stride * DivideUp(columns, kPanel)), depth, stride};
  }

  Panels WithDepth(Index rows) const { return {words, rows, panel_stride, word_stride}; }
  Panels FromColumn(Index column) const {
    return {words + column / kPanel * panel_stride, depth, panel_stride, word_stride};
  }

  // Views the panel at `column`, transposed, as a left factor of kPanel rows.
  Left Transposed(Index column) const { return {FromColumn(column).words, 1, word_stride}; }

  // Packs the rows row_at(k), rounded to Real, into the panels of `columns`. `rows` must begin at a
  // word boundary.
  template <class Real = float, class RowAt>
  [[gnu::noinline]] void Fill(Range rows, Range columns, RowAt row_at) const {
    for (Index k = rows.begin; k < rows.end; k += kPerWord<Factor>) {
      const auto row = row_at(k);
      const auto next = kPerWord<Factor> == 2 && k + 1 < depth ? row_at(k + 1) : decltype(row){};
      float* to = FromColumn(columns.begin).words + k / kPerWord<Factor> * kPanel;
      for (Index panel = columns.begin; panel < columns.end; panel += kPanel, to += panel_stride) {
        for (Index i = 0; i < kPanel; i += kLanes) {
          const Vec v = row[panel + i];
          Store(to + i, kPerWord<Factor> == 2 ? Pairs(v, next[panel + i]) : Rounded<Real>(v));
        }
      }
    }
  }

  // Packs `count` rows of `from` as the first columns, and zeroes the rest of the last panel.
  void FillTransposed(Matrix<float> from, Index count) const {
    for (Index first = 0; first < count; first += kPanel) {
      const Matrix<float> panel{FromColumn(first).words, kPanel};
      if (first + kPanel > count) Row<float>{panel.data, depth * kPanel}.Clear();
      Transpose(panel, from.From(first), std::min(kPanel, count - first));
    }
  }
};

// Views some rows of a matrix as a right factor, without packing. The rows must be padded to whole
// panels, as an Arena's are.
inline Panels<float> InPlace(Matrix<float> matrix, Range rows) {
  return {matrix.From(rows.begin).data, rows.size(), kPanel, matrix.stride};
}

}  // namespace seqkit
