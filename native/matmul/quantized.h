// Dot products of one float32 vector with rows of quantised weights, which are read in place.
//
// Both formats sum a group's integers times x first, and apply the group's scale to that sum.
#pragma once

#include "core/thin.h"
#include "matmul/call.h"

namespace seqkit {

// One step of the dot products, over kGroups groups. Prepare turns that part of x into kFloats
// floats, and Add adds its products with four rows to four vectors of sums. At the end of a row,
// only `count` of the groups exist.
template <int kBits>
struct GroupDots;

template <>
struct GroupDots<8> {
  static constexpr Index kGroups = 2, kFloats = kGroups * kGroup;

  static void Prepare(Row<float> x, Index first, float* to) {
    for (Index i = 0; i < kFloats; i += kLanes) Store(to + i, x[first + i]);
  }

  [[gnu::always_inline]] static void Add(const float* x, const QuantizedRow<8> (&rows)[4],
                                         Index first, Index count, Vec (&sums)[4]) {
#pragma GCC unroll 2
    for (Index group = first; group < first + count; ++group, x += kGroup) {
      Unrolled<4>([&](int r) {
        const std::int8_t* values = rows[r].values + group * kGroup;
        Vec sum = ToFloats(LoadBytes(values)) * Load(x);
#pragma GCC unroll 8
        for (int i = kLanes; i < kGroup; i += kLanes) {
          sum = MultiplyAdd(ToFloats(LoadBytes(values + i)), Load(x + i), sum);
        }
        // Broadcasting before the shift keeps the scale out of the integer registers.
        using Shorts = std::uint16_t __attribute__((vector_size(sizeof(Words))));
        const Words scale = (Words)(Read<std::uint16_t>(rows[r].scales + group) + Shorts{}) << 16;
        sums[r] = MultiplyAdd(sum, (Vec)scale, sums[r]);
      });
    }
  }
};

// The nibbles are never moved into order. Each lane loads a word of eight, so four lanes hold a
// group, and a mask picks one nibble of every word. Nibble `n` of a half word then reads as 16^n
// times its value. Prepare permutes x and scales it to match, and works out what the offset of 8
// takes from each lane's sum.
template <>
struct GroupDots<4> {
  static constexpr Index kGroups = kLanes / 4, kFloats = 9 * kLanes;

  static void Prepare(Row<float> x, Index first, float* to) {
    for (Index group = 0; group < kGroups; ++group, first += kGroup, to += 4) {
      float padded[kGroup];
      for (Index i = 0; i < kGroup; i += kLanes) Store(padded + i, x[first + i]);
      Quad total{};
      Unrolled<2>([&](int high) {
        Quad bytes[4];
        Unrolled<4>([&](int i) { bytes[i] = Read<Quad>(padded + 16 * high + 4 * i); });
        Turn(bytes);
        Unrolled<4>([&](int byte) {
          const int nibble = 2 * byte + high;
          const Quad scaled = bytes[byte] * (1.0f / (1 << nibble % 4 * 4));
          std::memcpy(to + nibble * kLanes, &scaled, sizeof scaled);
          total += bytes[byte];
        });
      });
      total *= -8;
      std::memcpy(to + 8 * kLanes, &total, sizeof total);
    }
  }

  [[gnu::always_inline]] static void Add(const float* x, const QuantizedRow<4> (&rows)[4],
                                         Index group, Index count, Vec (&sums)[4]) {
    Words words[4];
    Vec sum[4];
    Unrolled<4>([&](int r) {
      words[r] = Words{};
      std::memcpy(&words[r], rows[r].values + group * kGroup / 2, count * kGroup / 2);
      sum[r] = Load(x + 8 * kLanes);
    });
    Unrolled<8>([&](int nibble) {
      const Vec factor = Load(x + nibble * kLanes);
      Unrolled<4>([&](int r) {
        if (nibble == 4) words[r] >>= 16;
        const Vec weights = ToFloats((Integers)(words[r] & 15u << nibble % 4 * 4));
        sum[r] = MultiplyAdd(weights, factor, sum[r]);
      });
    });
    Unrolled<4>([&](int r) {
      sums[r] = MultiplyAdd(sum[r], Spread(rows[r].scales + group, count), sums[r]);
    });
  }

 private:
  // Puts each of `count` scales in four lanes, and zeros in the rest.
  [[gnu::always_inline]] static Vec Spread(const Bfloat* scales, Index count) {
    std::uint32_t pairs[DivideUp(kGroups, 2)] = {};
    std::memcpy(pairs, scales, count * sizeof(Bfloat));
    Words spread{}, shifts{};
    Unrolled<kLanes>([&](int i) { shifts[i] = i / 4 % 2 ? 0 : 16; });
    if constexpr (kGroups <= 2) {
      spread += pairs[0];
    } else {
      Unrolled<kLanes>([&](int i) { spread[i] = pairs[i / 8]; });
    }
    return (Vec)(spread << shifts & 0xffff0000);
  }
};

// The size of a vector that has been prepared for MultiplyQuantized.
template <int kBits>
Index PreparedFloats(Index inputs) {
  return DivideUp(inputs, GroupDots<kBits>::kGroups * kGroup) * GroupDots<kBits>::kFloats;
}

template <int kBits>
[[gnu::flatten]] void Prepare(Row<float> x, float* to) {
  using Dots = GroupDots<kBits>;
  for (Index i = 0; i < x.width; i += Dots::kGroups * kGroup, to += Dots::kFloats) {
    Dots::Prepare(x, i, to);
  }
}

// Stores some columns of `x @ weights.T` in the first `rows` rows of `out`.
template <int kBits>
[[gnu::noinline, gnu::flatten]] void MultiplyQuantized(Matrix<float> prepared,
                                                       Quantized<kBits> weights, Matrix<float> out,
                                                       Index rows, Range columns) {
  using Dots = GroupDots<kBits>;
  constexpr Index kGroups = Dots::kGroups;
  const Index groups = weights.groups;
  thin::ForQuarters(columns, [&](const Index(&at)[4]) {
    QuantizedRow<kBits> four[4];
    Unrolled<4>([&](int c) {
      four[c] = weights[at[c]];
      thin::PrefetchAhead(four[c].scales + groups, 2 * kLine);
    });
    for (Index row = 0; row < rows; ++row) {
      const float* x = prepared.data + row * prepared.stride;
      Vec sums[4] = {};
      Index group = 0;
      for (; group + kGroups <= groups; group += kGroups, x += Dots::kFloats) {
        Unrolled<4>(
            [&](int c) { thin::PrefetchAhead(four[c].values + group * weights.kGroupBytes); });
        Dots::Add(x, four, group, kGroups, sums);
      }
      if (groups % kGroups) Dots::Add(x, four, group, std::size_t(groups) % kGroups, sums);
      const Quad dots = Sums(sums);
      Unrolled<4>([&](int c) { out.data[row * out.stride + at[c]] = dots[c]; });
    }
  });
}

}  // namespace seqkit
