// Non-owning views of rows and matrices, and the arena that allocates them from the workspace.
#pragma once

#include <algorithm>
#include <cstddef>

#include "core/range.h"
#include "core/simd.h"

namespace seqkit {

// A column index at which a full SIMD vector is known to fit in the row, so it needs no check.
enum Whole : Index {};

// Calls visit(column) for each SIMD vector in the columns. Only a partial last one is not Whole.
template <class Visit>
[[gnu::always_inline]] inline void ForVectors(Range columns, Visit visit) {
  Index column = columns.begin;
  for (; column + kLanes <= columns.end; column += kLanes) visit(Whole{column});
  if (column < columns.end) visit(column);
}

// Calls visit(i) for each i below kCount, fully unrolled so that arrays can stay in registers.
template <int kCount, class Visit>
[[gnu::always_inline]] inline void Unrolled(Visit visit) {
#pragma GCC unroll 32
  for (int i = 0; i < kCount; ++i) visit(i);
}

// A bounds-checked row: reads past its end give zeros, and writes there are ignored. So a width
// need not be a multiple of the vector size, and an omitted array is a row of width 0.
template <class T>
struct Row {
  T* data = nullptr;
  Index width = 0;

  Vec operator[](Whole column) const { return Load(data + column); }
  Vec operator[](Index column) const {
    if (column + kLanes <= width) return Load(data + column);
    return column < width ? LoadFirst(data + column, width - column) : Vec{};
  }

  void Set(Whole column, Vec v) const { Store(data + column, v); }
  void Set(Index column, Vec v) const {
    if (column + kLanes <= width) return Store(data + column, v);
    if (column < width) StoreFirst(data + column, width - column, v);
  }

  template <class From>
  [[gnu::noinline]] void Copy(Row<From> from, Range columns) const {
    for (Index column = columns.begin; column < columns.end; column += kLanes) {
      Set(column, from[column]);
    }
  }

  template <class From>
  void Copy(Row<From> from) const {
    Copy(from, {0, width});
  }

  [[gnu::noinline]] void Copy(Row<float> from, float factor) const {
    for (Index column = 0; column < width; column += kLanes) Set(column, factor * from[column]);
  }

  template <class From>
  [[gnu::noinline]] void Add(Row<From> from) const {
    for (Index column = 0; column < width; column += kLanes) {
      Set(column, (*this)[column] + from[column]);
    }
  }

  void Clear() const { std::fill_n(data, width, T{}); }

  bool IsFinite() const {
    Vec zeros{};
    for (Index column = 0; column < width; column += kLanes) zeros += 0 * (*this)[column];
    return Sum(zeros) == 0;
  }

  void Prefetch() const {
    for (Index i = 0; i < width; i += kLine / sizeof(T)) {
      __builtin_prefetch(data + i, 0, 2);
      asm volatile("");  // Without this, GCC removes the call as having no effect.
    }
  }
};

// Rows of equal width, stored one after another, such as the gates of one token.
template <class T>
struct Planes {
  T* data;
  Index stride, width;

  Row<T> operator[](Index i) const { return {data + i * stride, width}; }
};

// A strided view of a matrix's column, which is read like a Row.
struct Column {
  const float* data;
  Index height, stride;

  Vec operator[](Index row) const {
    Vec v{};
    for (Index i = 0; i < kLanes && row + i < height; ++i) v[i] = data[(row + i) * stride];
    return v;
  }
};

template <class T>
struct Matrix {
  T* data = nullptr;
  Index width = 0, stride = width;

  // A negative index or a null matrix gives an empty row.
  Row<T> operator[](Index row) const {
    return data && row >= 0 ? Row<T>{data + row * stride, width} : Row<T>{};
  }

  Matrix From(Index row) const { return {data ? data + row * stride : data, width, stride}; }
  Matrix Columns(Index first, Index count) const {
    return {data ? data + first : data, count, stride};
  }
};

inline float Dot(Row<float> a, Row<float> b) {
  Vec sums{};
  for (Index i = 0; i < a.width; i += kLanes) sums = MultiplyAdd(a[i], b[i], sums);
  return Sum(sums);
}

// Writes the transpose of the first `rows` rows of `from` to `to`.
[[gnu::noinline]] inline void Transpose(Matrix<float> to, Matrix<float> from, Index rows) {
  const Index whole_rows = rows / 4 * 4, whole_columns = from.width / 4 * 4;
  for (Index r = 0; r < whole_rows; r += 4) {
    for (Index c = 0; c < whole_columns; c += 4) {
      Quad block[4];
      Unrolled<4>([&](int i) { block[i] = Read<Quad>(from.data + (r + i) * from.stride + c); });
      Turn(block);
      Unrolled<4>([&](int i) { std::memcpy(to.data + (c + i) * to.stride + r, block + i, 16); });
    }
  }
  for (Index r = 0; r < rows; ++r) {
    for (Index c = r < whole_rows ? whole_columns : 0; c < from.width; ++c) {
      to.data[c * to.stride + r] = from.data[r * from.stride + c];
    }
  }
}

// A bump allocator over the workspace. Given null memory, it only measures how much is needed.
class Arena {
 public:
  explicit Arena(std::byte* memory) : memory_(memory) {
    used_ = memory ? -reinterpret_cast<std::uintptr_t>(memory) % kLine : kLine;
  }

  std::size_t used() const { return used_; }

  template <class T>
  T* Take(Index count) {
    T* taken = memory_ ? reinterpret_cast<T*>(memory_ + used_) : nullptr;
    used_ += RoundUp(count * sizeof(T), kLine);
    return taken;
  }

  // The stride is an odd number of cache lines, so that a column maps to all cache sets.
  template <class T>
  Matrix<T> Take(Index rows, Index width) {
    const Index stride = (DivideUp(width * sizeof(T), kLine) | 1) * kLine / sizeof(T);
    return {Take<T>(rows * stride), width, stride};
  }

 private:
  std::byte* memory_;
  std::size_t used_;
};

}  // namespace seqkit
