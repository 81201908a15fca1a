// The attributes of a call, and views of the matrices in each format that it may hold.
#pragma once

#include "core/matrix.h"
#include "core/operation.h"

namespace seqkit {

inline constexpr Index kMostMatrices = 3;

// The call computes x[rows, inputs] @ weights[inputs, outputs] in float32, for each matrix.
struct Shape {
  Index rows, inputs;
  Index matrices, outputs[kMostMatrices];
  Index x_bits;        // 32 for float32, or 16 for bfloat16.
  Index weight_bits;   // The same, or 8 or 4 for quantised weights.
  Index x_transposed;  // Whether x is stored as [inputs, rows].
  Index transposed;    // Whether the weights are stored as [outputs, inputs].
  Index blocked;       // Whether to pack the operands, which pays off for many rows.
  Index half;          // Whether a blocked product rounds its operands to bfloat16.
  Index cores;
};

inline constexpr Index kGroup = 32;  // The quantised weights that share a scale.

inline float ToFloat(Bfloat value) {
  const std::uint32_t bits = std::uint32_t(value) << 16;
  return Read<float>(&bits);
}

// A row in the format of seqkit/ops/matmul/quantized.py, which is read like a Row. It is padded to
// whole groups, and a column must be a multiple of kLanes.
template <int kBits>
struct QuantizedRow {
  static constexpr Index kGroupBytes = kGroup * kBits / 8;

  const std::int8_t* values = nullptr;
  const Bfloat* scales = nullptr;
  Index width = 0;

  Vec operator[](Index column) const {
    if (column >= width) return Vec{};
    const std::size_t group = std::size_t(column) / kGroup, within = std::size_t(column) % kGroup;
    Integers v = LoadBytes(values + group * kGroupBytes + within % kGroupBytes);
    if (kBits == 4) v = ((within < kGroupBytes ? v : v >> 4) & 15) - 8;
    return ToFloats(v) * ToFloat(scales[group]);
  }

  void Prefetch() const {
    Row<const std::int8_t>{values, width * kBits / 8}.Prefetch();
    __builtin_prefetch(scales, 0, 2);
  }
};

template <int kBits>
struct Quantized {
  static constexpr Index kGroupBytes = QuantizedRow<kBits>::kGroupBytes;

  const std::int8_t* values;
  const Bfloat* scales;
  Index width, groups;  // `groups` is the stride between rows.

  QuantizedRow<kBits> operator[](Index row) const {
    return {values + row * groups * kGroupBytes, scales + row * groups, width};
  }

  // `first` must begin a group.
  Quantized Columns(Index first, Index count) const {
    return {values + first / kGroup * kGroupBytes, scales + first / kGroup, count, groups};
  }
};

// Takes the call's next matrix, as it is stored.
template <int kBits>
auto NextMatrix(Arrays& arrays, Index height, Index width) {
  if constexpr (kBits >= 16) {
    using Real = std::conditional_t<kBits == 32, const float, const Bfloat>;
    return Matrix<Real>{arrays.Next<Real>(height * width, kRequired), width};
  } else {
    const Index groups = DivideUp(width, kGroup), bytes = groups * Quantized<kBits>::kGroupBytes;
    return Quantized<kBits>{arrays.Next<const std::int8_t>(height * bytes, kRequired),
                            arrays.Next<const Bfloat>(height * groups, kRequired), width, groups};
  }
}

template <int kBits>
using Stored = decltype(NextMatrix<kBits>(std::declval<Arrays&>(), 0, 0));

}  // namespace seqkit
