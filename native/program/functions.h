// Vector math functions that are right for all floats: NaN, infinities and both zeros come out as
// in XLA.
#pragma once

#include <cmath>

#include "core/simd.h"

namespace seqkit::ieee {

inline constexpr float kInfinity = HUGE_VALF;

inline Vec Abs(Vec x) { return (Vec)((Words)x & 0x7fffffff); }
inline Vec Sign(Vec x) { return x > 0 ? Splat(1) : x < 0 ? Splat(-1) : x; }

inline Vec Max(Vec a, Vec b) {
  return a == b ? (Vec)((Words)a & (Words)b) : (a > b) | (a != a) ? a : b;
}
inline Vec Min(Vec a, Vec b) { return -Max(-a, -b); }

inline Vec Exp(Vec x) {
  const auto large = x > 88;
  return seqkit::Exp(large ? x - 1 : x) * (large ? Splat(2.71828183f) : Splat(1));
}

inline Vec Expm1(Vec x) {
  const Vec t = Tanh(0.5f * x);
  return Abs(x) < 0.5f ? 2 * t / (1 - t) : Exp(x) - 1;
}

inline Vec Logistic(Vec x) { return 1 / (1 + Exp(-x)); }

// With x = m * 2^e and m near 1, the series of atanh gives log m.
inline Vec Log(Vec x) {
  constexpr std::uint32_t kRootOfHalf = 0x3f3504f3, kOne = 0x3f800000;
  const Words bits = (Words)x + (kOne - kRootOfHalf);
  const Vec m = (Vec)((bits & 0x7fffff) + kRootOfHalf);
  const Vec e = (Vec)(bits >> 23 | 0x4b000000) - (0x1p23f + 127);
  const Vec s = (m - 1) / (m + 1), z = s * s;
  const Vec rest = (((2.0f / 9 * z + 2.0f / 7) * z + 2.0f / 5) * z + 2.0f / 3) * z * s;
  const Vec edge = x == 0 ? Splat(-kInfinity) : x > 0 ? x : Splat(NAN);
  return (x > 0) & (x < kInfinity) ? e * 0.693147181f + (2 * s + rest) : edge;
}

// The ratio makes up for what rounding took from 1 + x.
inline Vec Log1p(Vec x) {
  const Vec u = 1 + x;
  return (u == 1) | (u == kInfinity) ? x : Log(u) * (x / (u - 1));
}

// A fit of erfc(z) * exp(z * z) / t on [0, 10], beyond which erfc is 0 in floats.
inline Vec Erfc(Vec x) {
  constexpr float kFit[] = {0.0135340216f, -0.0687069595f, 0.0461664647f, 0.0976084322f,
                            -0.102939963f, -0.172040582f,  0.145742759f,  0.55894351f,
                            0.687160909f,  0.510791361f};
  const Vec t = 2 / (2 + Abs(x)), u = t - 0.5f;
  Vec fit{};
#pragma GCC unroll 10
  for (const float coefficient : kFit) fit = fit * u + coefficient;
  const Vec tail = t * fit * seqkit::Exp(-x * x);
  return x < 0 ? 2 - tail : tail;
}

}  // namespace seqkit::ieee
