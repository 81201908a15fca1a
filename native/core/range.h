// Indices, ranges of them, and the sizes of the caches.
#pragma once

#include <algorithm>
#include <cstdint>

namespace seqkit {

using Index = std::int64_t;

inline constexpr Index kLine = 64;  // The bytes in a cache line.
// Columns are dealt with in panels of this many.
inline constexpr Index kPanel = kLine / sizeof(float);
inline constexpr Index kCachedFloats = 1 << 17;  // What a core's own cache can be trusted to hold.

constexpr Index DivideUp(Index n, Index by) { return (n + by - 1) / by; }
constexpr Index RoundUp(Index n, Index to) { return DivideUp(n, to) * to; }

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  Range Below(Index limit) const { return {std::min(begin, limit), std::min(end, limit)}; }

  // Part `i` of `parts` that are as equal as they can be, cut at multiples of `grain`.
  Range Part(Index i, Index parts, Index grain = 1) const {
    if (parts == 1) return *this;
    const Index grains = DivideUp(size(), grain);
    const auto cut = [&](Index k) { return begin + (k * grains / parts) * grain; };
    return Range{cut(i), cut(i + 1)}.Below(end);
  }
};

}  // namespace seqkit
