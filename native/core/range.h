// Indices, index ranges and cache sizes.
#pragma once

#include <algorithm>
#include <cstdint>

namespace seqkit {

using Index = std::int64_t;

inline constexpr Index kLine = 64;  // The bytes in a cache line.
// The number of columns in a panel, the unit in which matrices are packed and split.
inline constexpr Index kPanel = kLine / sizeof(float);
inline constexpr Index kCachedFloats = 1 << 17;  // A conservative size for a core's private cache.

constexpr Index DivideUp(Index n, Index by) { return (n + by - 1) / by; }
constexpr Index RoundUp(Index n, Index to) { return DivideUp(n, to) * to; }

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  Range Below(Index limit) const { return {std::min(begin, limit), std::min(end, limit)}; }

  // Returns part `i` of `parts` nearly equal parts, whose boundaries are multiples of `grain`.
  Range Part(Index i, Index parts, Index grain = 1) const {
    if (parts == 1) return *this;
    const Index grains = DivideUp(size(), grain);
    const auto cut = [&](Index k) { return begin + (k * grains / parts) * grain; };
    return Range{cut(i), cut(i + 1)}.Below(end);
  }
};

}  // namespace seqkit
