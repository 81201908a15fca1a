// Multiply-adds that wait for nothing: as many sums as a tile of the kernel's product has.
#include "core/simd.h"

// Returns how many floating-point operations it did.
extern "C" double MultiplyAdds(long turns, float factor, float* sink) {
  using namespace seqkit;
  Vec sums[kTileSums];
  for (int i = 0; i < kTileSums; ++i) sums[i] = Splat(i);
  const Vec v = Splat(factor);
  for (long turn = 0; turn < turns; ++turn) {
#pragma GCC unroll 24
    for (Vec& sum : sums) sum = MultiplyAdd(sum, v, v);
  }
  for (const Vec& sum : sums) *sink += sum[0] + sum[kLanes - 1];
  return 2.0 * turns * kTileSums * kLanes;
}
