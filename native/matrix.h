// Views of rows and matrices, ranges of their indices, and the workspace that they are cut from.
#pragma once

#include <algorithm>

#include "layer.h"
#include "simd.h"

namespace seqkit {

// Columns are dealt with in panels of this many: a cache line of floats.
inline constexpr Index kPanel = 16;

constexpr Index DivideUp(Index n, Index by) { return (n + by - 1) / by; }
constexpr Index RoundUp(Index n, Index to) { return DivideUp(n, to) * to; }

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  Range Below(Index limit) const { return {std::min(begin, limit), std::min(end, limit)}; }

  // Part `i` of `parts` that are as equal as they can be, cut at multiples of `grain`.
  Range Part(Index i, Index parts, Index grain = 1) const {
    const Index grains = DivideUp(size(), grain);
    const auto cut = [&](Index k) { return begin + (k * grains / parts) * grain; };
    return Range{cut(i), cut(i + 1)}.Below(end);
  }
};

// A row that reads as zeros past its end, and ignores what is written there. So a size need not
// be a multiple of anything, and an array that the caller left out is a row of width 0.
template <class T>
struct Row {
  T* data = nullptr;
  Index width = 0;

  Vec operator[](Index column) const {
    if (column + kLanes <= width) return Load(data + column);
    return column < width ? LoadEnd(data + column, width - column) : Vec{};
  }

  void Set(Index column, Vec v) const {
    if (column + kLanes <= width) return Store(data + column, v);
    if (column < width) StoreEnd(data + column, width - column, v);
  }

  template <class From>
  void Copy(Row<From> from, Range columns) const {
    for (Index column = columns.begin; column < columns.end; column += kLanes) {
      Set(column, from[column]);
    }
  }

  template <class From>
  void Copy(Row<From> from) const {
    Copy(from, {0, width});
  }

  void Clear() const { std::fill_n(data, width, T{}); }

 private:
  [[gnu::noinline]] static Vec LoadEnd(T* from, Index count) {
    std::remove_const_t<T> whole[kLanes] = {};
    std::copy_n(from, count, whole);
    return Load(whole);
  }

  [[gnu::noinline]] static void StoreEnd(T* to, Index count, Vec v) {
    T whole[kLanes];
    Store(whole, v);
    std::copy_n(whole, count, to);
  }
};

template <class T>
struct Matrix {
  T* data = nullptr;
  Index width = 0, stride = width;

  // A negative index, like a null matrix, gives an empty row.
  Row<T> operator[](Index row) const {
    return data && row >= 0 ? Row<T>{data + row * stride, width} : Row<T>{};
  }

  Matrix From(Index row) const { return {data ? data + row * stride : data, width, stride}; }
  Matrix Columns(Index first, Index count) const {
    return {data ? data + first : data, count, stride};
  }
};

// Deals out a workspace. With none to deal from, it only adds up how much is needed.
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

  // Rows are an odd number of cache lines apart, so that a column spreads over the whole cache.
  template <class T>
  Matrix<T> Take(Index rows, Index width) {
    const Index stride = (DivideUp(width * sizeof(T), kLine) | 1) * kLine / sizeof(T);
    return {Take<T>(rows * stride), width, stride};
  }

 private:
  static constexpr Index kLine = 64;
  std::byte* memory_;
  std::size_t used_;
};

}  // namespace seqkit
