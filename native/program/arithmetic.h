// Runs one instruction that is not a matmul, on a few rows.
#pragma once

#include "core/matrix.h"
#include "program/functions.h"
#include "program/program.h"

namespace seqkit {

// The first row of some tokens in each space.
struct Frame {
  Matrix<float> spaces[kSpaces];

  Matrix<float> At(Operand operand, Index width) const {
    const Matrix<float>& space = spaces[operand.space];
    return {space.data + operand.offset, width, space.stride};
  }
};

namespace arithmetic {

template <class Function, std::size_t... k>
[[gnu::noinline, gnu::flatten]] void Map(const Instruction& it, const Frame& frame, Index rows,
                                         Function function, std::index_sequence<k...>) {
  const Index width = it.width, steps[] = {it.in[k].step * kLanes...};
  const Matrix<float> out = frame.At(it.out, width), in[] = {frame.At(it.in[k], width)...};
  for (Index row = 0; row < rows; ++row) {
    // A broadcast operand is read from a vector of copies, so one loop serves every stride.
    const Vec first[] = {Splat(in[k].data[row * in[k].stride])...};
    const float* from[] = {steps[k] ? in[k].data + row * in[k].stride
                                    : reinterpret_cast<const float*>(first + k)...};
    float* to = out.data + row * out.stride;
    Index left = width;
#pragma GCC unroll 2
    for (; left >= kLanes; left -= kLanes, to += kLanes, ((from[k] += steps[k]), ...)) {
      Store(to, function(Load(from[k])...));
    }
    if (width == 1) {
      *to = function(first[k]...)[0];
    } else if (left) {
      StoreFirst(to, left, function(LoadFirst(from[k], left)...));
    }
  }
}

// `neutral` is the reduction's identity element.
template <class Function>
[[gnu::noinline, gnu::flatten]] void Reduce(const Instruction& it, const Frame& frame, Index rows,
                                            float neutral, Function function) {
  const Index width = it.width;
  const Matrix<float> out = frame.At(it.out, 1), in = frame.At(it.in[0], width);
  for (Index row = 0; row < rows; ++row) {
    const float* from = in.data + row * in.stride;
    Vec all[4] = {Splat(neutral), Splat(neutral), Splat(neutral), Splat(neutral)};
    Index i = 0;
    for (; i + 4 * kLanes <= width; i += 4 * kLanes) {
      Unrolled<4>([&](int v) { all[v] = function(all[v], Load(from + i + v * kLanes)); });
    }
    Vec v = function(function(all[0], all[1]), function(all[2], all[3]));
    for (; i + kLanes <= width; i += kLanes) v = function(v, Load(from + i));
    Vec lanes[kLanes];
    Unrolled<kLanes>([&](int lane) { lanes[lane] = Splat(v[lane]); });
    Unrolled<kLanes - 1>([&](int n) {
      const int to = kLanes - 2 - n;
      lanes[to / 2] = function(lanes[to / 2], lanes[to + 1]);
    });
    for (v = lanes[0]; i < width; ++i) v = function(v, Splat(from[i]));
    out.data[row * out.stride] = v[0];
  }
}

// The rarer functions are the C library's.
template <class... Floats>
auto EachLane(float (*function)(Floats...)) {
  return [function](auto... vectors) {
    Vec result{};
    for (int i = 0; i < kLanes; ++i) result[i] = function(vectors[i]...);
    return result;
  };
}

inline void Run(const Instruction& it, const Frame& frame, Index rows) {
  const auto one = [&](auto f) { Map(it, frame, rows, f, std::make_index_sequence<1>()); };
  const auto two = [&](auto f) { Map(it, frame, rows, f, std::make_index_sequence<2>()); };
  const auto three = [&](auto f) { Map(it, frame, rows, f, std::make_index_sequence<3>()); };
  const auto reduce = [&](float neutral, auto f) { Reduce(it, frame, rows, neutral, f); };
  const auto add = [](Vec a, Vec b) { return a + b; };
  const auto max = [](Vec a, Vec b) { return ieee::Max(a, b); };
  const auto min = [](Vec a, Vec b) { return ieee::Min(a, b); };
  // clang-format off
  switch (it.op) {
    case kReduceSum: return reduce(0, add);
    case kReduceMax: return reduce(-ieee::kInfinity, max);
    case kReduceMin: return reduce(ieee::kInfinity, min);
    case kCopy: return one([](Vec x) { return x; });
    case kBfloat: return one([](Vec x) { return Rounded<Bfloat>(x); });
    case kNeg: return one([](Vec x) { return -x; });
    case kAbs: return one([](Vec x) { return ieee::Abs(x); });
    case kSign: return one([](Vec x) { return ieee::Sign(x); });
    case kFloor: return one(EachLane(floorf));
    case kCeil: return one(EachLane(ceilf));
    case kRound: return one(EachLane(nearbyintf));
    case kSqrt: return one([](Vec x) { return Sqrt(x); });
    case kRsqrt: return one([](Vec x) { return 1 / Sqrt(x); });
    case kExp: return one([](Vec x) { return ieee::Exp(x); });
    case kExpm1: return one([](Vec x) { return ieee::Expm1(x); });
    case kLog: return one([](Vec x) { return ieee::Log(x); });
    case kLog1p: return one([](Vec x) { return ieee::Log1p(x); });
    case kTanh: return one([](Vec x) { return Tanh(x); });
    case kLogistic: return one([](Vec x) { return ieee::Logistic(x); });
    case kSin: return one(EachLane(sinf));
    case kCos: return one(EachLane(cosf));
    case kAtan: return one(EachLane(atanf));
    case kErf: return one(EachLane(erff));
    case kErfc: return one([](Vec x) { return ieee::Erfc(x); });
    case kAdd: return two(add);
    case kSub: return two([](Vec a, Vec b) { return a - b; });
    case kMul: return two([](Vec a, Vec b) { return a * b; });
    case kDiv: return two([](Vec a, Vec b) { return a / b; });
    case kMax: return two(max);
    case kMin: return two(min);
    case kPow: return two(EachLane(powf));
    case kRem: return two(EachLane(fmodf));
    case kEq: return two([](Vec a, Vec b) { return a == b ? Splat(1) : Vec{}; });
    case kNe: return two([](Vec a, Vec b) { return a != b ? Splat(1) : Vec{}; });
    case kLt: return two([](Vec a, Vec b) { return a < b ? Splat(1) : Vec{}; });
    case kLe: return two([](Vec a, Vec b) { return a <= b ? Splat(1) : Vec{}; });
    case kSelect: return three([](Vec which, Vec a, Vec b) { return which != 0 ? b : a; });
    case kMulAdd: return three([](Vec a, Vec b, Vec sum) { return MultiplyAdd(a, b, sum); });
    default: return;
  }
  // clang-format on
}

}  // namespace arithmetic
}  // namespace seqkit
