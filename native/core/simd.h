// SIMD vectors of floats. This is the only file with code for specific instruction sets.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace seqkit {

// A vector has kLanes floats. A matmul's tile has up to kTileRows rows, and keeps up to kTileSums
// accumulator vectors in registers. With SEQKIT_EMULATE_BF16, portable code takes the sizes and the
// bfloat16 products of AVX-512, so that the fuzzer can test those paths on any CPU.
#if defined(__AVX512F__) || defined(SEQKIT_EMULATE_BF16)
inline constexpr int kLanes = 16, kTileRows = 6, kTileSums = 24;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8, kTileRows = 6, kTileSums = 12;
#elif defined(__aarch64__) && !defined(SEQKIT_PORTABLE)
inline constexpr int kLanes = 4, kTileRows = 5, kTileSums = 20;
#else
inline constexpr int kLanes = 4, kTileRows = 2, kTileSums = 8;
#endif

#if defined(__AVX512BF16__) || defined(SEQKIT_EMULATE_BF16)
inline constexpr bool kHasBfloatProducts = true;
#else
inline constexpr bool kHasBfloatProducts = false;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Integers = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

// A bfloat16, which is the upper half of a float.
enum class Bfloat : std::uint16_t {};

template <class T>
inline T Read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline Vec Splat(float value) { return value - Vec{}; }

inline Vec ToFloats(Integers v) { return __builtin_convertvector(v, Vec); }

// Rounds to the nearest bfloat16, ties to even, and leaves it in the upper half of each word.
inline Words RoundUpperHalves(Vec v) {
  const Words bits = (Words)v, rounded = bits + 0x7fff + (bits >> 16 & 1);
  return (v == v ? rounded : bits | 0x400000) & 0xffff0000;
}

inline Halves Narrow(Vec v) {
#if defined(__AVX512BF16__)
  return (Halves)_mm512_cvtneps_pbh(v);
#else
  return __builtin_convertvector(RoundUpperHalves(v) >> 16, Halves);
#endif
}

inline Words Widen(Halves halves) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu16_epi32(-1, (__m256i)halves);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Words);
#endif
}

inline Vec Load(const float* from) { return Read<Vec>(from); }
inline Vec Load(const Bfloat* from) { return (Vec)(Widen(Read<Halves>(from)) << 16); }

// Loads kLanes signed bytes, one into each lane.
inline Integers LoadBytes(const std::int8_t* from) {
#if defined(__AVX512F__)
  return (Integers)_mm512_maskz_cvtepi8_epi32(-1, Read<__m128i>(from));
#elif defined(__AVX2__)
  return (Integers)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(Read<std::int64_t>(from)));
#elif defined(__aarch64__) && !defined(SEQKIT_PORTABLE)
  const int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(Read<std::int32_t>(from)));
  return (Integers)vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
#else
  using Bytes = std::int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(Read<Bytes>(from), Integers);
#endif
}

inline void Store(float* to, Vec v) {
  // Clang ignores a lower alignment on `using`. Unlike memcpy, this store can alias only floats.
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = v;
}
inline void Store(Bfloat* to, Vec v) {
  const Halves halves = Narrow(v);
  std::memcpy(to, &halves, sizeof halves);
}

// Load and Store for fewer than kLanes elements. The rest are read as zeros, and not written.
template <class T>
[[gnu::noinline]] Vec LoadFirst(const T* from, int count) {
  T whole[kLanes] = {};
  std::memcpy(whole, from, count * sizeof(T));
  return Load(whole);
}

template <class T>
[[gnu::noinline]] void StoreFirst(T* to, int count, Vec v) {
  T whole[kLanes];
  Store(whole, v);
  std::memcpy(to, whole, count * sizeof(T));
}

#if defined(__AVX512F__)
inline __mmask16 First(int count) { return (1u << count) - 1; }
inline Vec LoadFirst(const float* from, int count) {
  return _mm512_maskz_loadu_ps(First(count), from);
}
inline Vec LoadFirst(const Bfloat* from, int count) {
  return (Vec)(Widen((Halves)_mm256_maskz_loadu_epi16(First(count), from)) << 16);
}
inline void StoreFirst(float* to, int count, Vec v) { _mm512_mask_storeu_ps(to, First(count), v); }
inline void StoreFirst(Bfloat* to, int count, Vec v) {
  _mm256_mask_storeu_epi16(to, First(count), (__m256i)Narrow(v));
}
#elif defined(__AVX2__)
inline __m256i First(int count) {
  return (__m256i)(Words{0, 1, 2, 3, 4, 5, 6, 7} < unsigned(count));
}
inline Vec LoadFirst(const float* from, int count) {
  return _mm256_maskload_ps(from, First(count));
}
inline void StoreFirst(float* to, int count, Vec v) { _mm256_maskstore_ps(to, First(count), v); }
#endif

// Packs a bfloat16 of `low` and one of `high` into each 32-bit word.
inline Vec Pairs(Vec low, Vec high) {
  return (Vec)(Widen(Narrow(low)) | Widen(Narrow(high)) << 16);
}

// Rounds `v` to the precision of Real.
template <class Real>
inline Vec Rounded(Vec v) {
  if (sizeof(Real) == 4) return v;
  return kHasBfloatProducts ? Pairs(Vec{}, v) : (Vec)RoundUpperHalves(v);
}

// sum + a * b. An explicit FMA makes tiles of every shape round in the same way.
inline Vec MultiplyAdd(Vec a, Vec b, Vec sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__) && !defined(SEQKIT_PORTABLE)
  return vfmaq_f32(sum, a, b);
#else
  return sum + a * b;
#endif
}

// The same for words that each hold two bfloat16s. Both products are added to the sum.
inline Vec MultiplyAdd(Words a, Words b, Vec sum) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  sum = MultiplyAdd((Vec)(a & 0xffff0000), (Vec)(b & 0xffff0000), sum);
  return MultiplyAdd((Vec)(a << 16), (Vec)(b << 16), sum);
#endif
}

// Clamps `v` to [-limit, limit]. NaN is preserved.
inline Vec Clamp(Vec v, float limit) {
  const Vec high = Splat(limit), low = Splat(-limit);
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(-1, low, _mm512_maskz_min_ps(-1, high, v));
#elif defined(__AVX2__)
  return _mm256_max_ps(low, _mm256_min_ps(high, v));
#else
  v = high < v ? high : v;
  return low > v ? low : v;
#endif
}

inline Vec Sqrt(Vec v) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(-1, v);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(v);
#else
  for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
#endif
}

// A minimax rational approximation on [0, 9], with a relative error below 4e-7. It is exactly 1
// from 9.4 up, so a saturated gate neither decays nor amplifies the state.
[[gnu::always_inline]] inline Vec Tanh(Vec x) {
  x = Clamp(x, 10);
  const Vec s = x * x;
  const Vec p = (((1.34198261e-8f * s + 2.06612658e-5f) * s + 3.49899614e-3f) * s + 0.133839801f);
  const Vec q = (((7.80473101e-7f * s + 3.29103874e-4f) * s + 2.58902069e-2f) * s + 0.46717301f);
  return Clamp(x * (p * s + 1.0f) / (q * s + 1.0f), 1);
}

[[gnu::always_inline]] inline Vec Sigmoid(Vec x) { return 0.5f * Tanh(0.5f * x) + 0.5f; }

// A NaN in `b` is propagated, but one in `a` may not be.
inline Vec Max(Vec a, Vec b) { return a > b ? a : b; }

// Its relative error is below 2e-7. It is exactly 1 at 0, and 0 below -87.7.
[[gnu::always_inline]] inline Vec Exp(Vec x) {
  x = Clamp(x, 88.38f);
  // Adding `shift` rounds to an integer, and leaves it in the low bits with the exponent bias
  // added.
  const Vec shift = Splat(0x1.8p23f + 127), shifted = MultiplyAdd(x, Splat(1.44269504f), shift);
  const Vec n = Max(Splat(-127), shifted - shift), r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const Vec p = ((1.38992e-3f * r + 8.36890e-3f) * r + 4.166685e-2f) * r + 0.16666519f;
  return (((p * r + 0.5f) * r + 1.0f) * r + 1.0f) * (Vec)((Words)(n + shift) << 23);
}

using Quad = float __attribute__((vector_size(16)));

// Transposes a 4 x 4 block in place.
inline void Turn(Quad (&rows)[4]) {
  const auto low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
  const Quad a = low(rows[0], rows[2]), b = low(rows[1], rows[3]);
  const Quad c = high(rows[0], rows[2]), d = high(rows[1], rows[3]);
  rows[0] = low(a, b), rows[1] = high(a, b), rows[2] = low(c, d), rows[3] = high(c, d);
}

// Returns the horizontal sum of each of four vectors.
[[gnu::always_inline]] inline Quad Sums(const Vec* four) {
  Quad rows[4];
#pragma GCC unroll 4
  for (int r = 0; r < 4; ++r) {
    const Vec v = four[r];
    rows[r] = Quad{v[0], v[1], v[2], v[3]};
#pragma GCC unroll 4
    for (int i = 4; i < kLanes; i += 4) rows[r] += Quad{v[i], v[i + 1], v[i + 2], v[i + 3]};
  }
  Turn(rows);
  return (rows[0] + rows[2]) + (rows[1] + rows[3]);
}

inline float Sum(Vec v) {
  const Vec four[4] = {v};
  return Sums(four)[0];
}

// Hints to the core that this thread is in a spin loop.
inline void Pause() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// While this is in scope, the thread flushes denormals to zero, as XLA does. Vanishing gradients
// produce many denormals, and results must not depend on which thread ran a task.
class FlushDenormals {
 public:
  FlushDenormals() { Set(saved_ | kFlush); }
  ~FlushDenormals() { Set(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlush = 0x8040;
  static std::uint64_t Get() { return _mm_getcsr(); }
  static void Set(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlush = 1 << 24;
  static std::uint64_t Get() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Set(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr std::uint64_t kFlush = 0;
  static std::uint64_t Get() { return 0; }
  static void Set(std::uint64_t) {}
#endif
  const std::uint64_t saved_ = Get();
};

}  // namespace seqkit
