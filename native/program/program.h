// The bytecode for one step of any cell, forward or backward. It is written by
// seqkit/rnn/backends/native/program/assembler.py, and docs/step-compiler.md has an example.
//
// An instruction says what happens to one token, and is run for many at once. A program has no
// branches and no addresses that depend on data, so checking it once keeps it within bounds.
#pragma once

#include <array>
#include <limits>

#include "core/operation.h"

namespace seqkit {

// The memory spaces. The first four have a row for each token, and the others one row in all.
enum Space : std::int32_t {
  kTile,       // Lasts from one matmul to the next.
  kLane,       // Lasts for a step. It begins with the state, which lasts for a sequence.
  kBlock,      // Lasts through all three phases.
  kResiduals,  // What the forward pass saves for the backward pass.
  kSums,       // Element-wise sums over tokens, which are added to the start of kTotals.
  kShared,     // Weights and constants.
  kTotals,     // The weights' gradients.
  kSpaces,
};

// Only kLoop runs in order of time. The other phases take a block of steps at once.
enum Phase : std::int32_t { kPrologue, kLoop, kEpilogue, kPhases };

// clang-format off
enum Op : std::int32_t {
  kRead,     // out = the token's row of input number `depth`.
  kWrite,    // The token's row of output number `depth` = in[0].
  kMatmul,  // out = in[0] @ in[1], which is [depth, width], packed in panels.
  kOuter,    // out, which is [depth, width], += the outer product of in[0] and in[1].
  kReduceSum, kReduceMax, kReduceMin,  // One number from `width` of them.
  // The rest are element-wise. True is 1, and false is 0.
  kCopy, kBfloat, kNeg, kAbs, kSign, kFloor, kCeil, kRound, kSqrt, kRsqrt, kExp, kExpm1, kLog,
  kLog1p, kTanh, kLogistic, kSin, kCos, kAtan, kErf, kErfc,
  kAdd, kSub, kMul, kDiv, kMax, kMin, kPow, kRem, kEq, kNe, kLt, kLe,
  kSelect,  // in[0] ? in[2] : in[1]
  kMulAdd,  // in[0] * in[1] + in[2]
  kOps,
};
// clang-format on

constexpr int Arity(Op op) { return op >= kSelect ? 3 : op >= kAdd ? 2 : 1; }

struct Operand {
  Space space;
  std::int32_t offset;
  std::int32_t step;  // The stride: 1, or 0 to broadcast one element.
};

struct Instruction {
  Phase phase;
  Op op;
  std::int32_t width, depth;
  Operand out, in[3];

  bool IsMatmul() const { return op == kMatmul || op == kOuter; }
};

// A call's attributes.
struct Shape {
  Index rows, time, segments, reverse, cores;
  Index instructions, inputs, outputs, state;
  Index widths[kSpaces];

  Index slots() const { return rows * time; }

  static Shape From(Attributes attributes) {
    constexpr Index kMost = std::numeric_limits<std::int32_t>::max();
    const auto shape = attributes.As<Shape>();
    const Index* values = attributes.values;
    Require(*std::max_element(values, values + attributes.count) <= kMost);
    Require(shape.slots() <= kMost && shape.cores > 0);
    Require(shape.state <= shape.widths[kLane] && shape.widths[kSums] <= shape.widths[kTotals]);
    return shape;
  }
};

// A matmul, or all the instructions between two matmuls.
struct Stage {
  const Instruction *begin, *end;
};

class Program {
 public:
  // It throws unless each instruction stays in its spaces, and writes only what its task owns.
  Program(const Shape& shape, bool backward, const Instruction* code, const std::int32_t* arrays)
      : shape_(shape), backward_(backward), arrays_(arrays) {
    for (const Instruction* at = code; at < code + shape.instructions; ++at) {
      const bool ordered = at->phase >= (at == code ? kPrologue : at[-1].phase);
      if (!ordered || at->phase >= kPhases || !IsSound(*at)) {
        throw std::invalid_argument("The program is not sound.");
      }
      std::vector<Stage>& own = stages[at->phase];
      if (own.empty() || at->IsMatmul() || at[-1].IsMatmul()) own.push_back({at, at});
      ++own.back().end;
      const Index size = Index{at->width} * (at->IsMatmul() ? at->depth : kPanel);
      work += size;
      if (at->op == kMatmul && at->phase == kLoop) step_weights += size;
    }
  }

  std::array<std::vector<Stage>, kPhases> stages;
  double work = 0;  // For one token, in multiplications.
  Index step_weights = 0;

 private:
  bool IsSound(const Instruction& it) const {
    const auto fits = [&](Operand at, Index size) {
      return at.space >= 0 && at.space < kSpaces && at.offset >= 0 &&
             at.offset + size <= shape_.widths[at.space] &&
             (at.space != kLane || it.phase == kLoop);
    };
    const auto reads = [&](Operand at, Index size) { return fits(at, size) && at.space < kTotals; };
    const auto writes = [&](Index size) {
      return fits(it.out, size) && it.out.space <= kSums &&
             !(backward_ && it.out.space == kResiduals);
    };
    const auto is_array = [&](Index first, Index count) {
      return it.depth < count && arrays_[first + it.depth] == it.width;
    };
    // Tiles and sums belong to one task, and a matmul is divided among tasks differently.
    const auto lasts = [](Operand at) { return at.space != kTile && at.space != kSums; };
    const auto [a, b, c] = it.in;
    const Index width = it.width, depth = it.depth;

    if (it.op < 0 || it.op >= kOps || width < 1 || depth < it.IsMatmul()) return false;
    if (it.op == kRead) return is_array(0, shape_.inputs) && writes(width);
    if (it.op == kWrite) return is_array(shape_.inputs, shape_.outputs) && reads(a, width);
    if (it.op == kMatmul) {
      const bool apart = a.space != it.out.space || a.offset + depth <= it.out.offset ||
                         it.out.offset + width <= a.offset;
      return writes(width) && lasts(it.out) && reads(a, depth) && lasts(a) && apart &&
             b.space == kShared && fits(b, depth * RoundUp(width, kPanel));
    }
    if (it.op == kOuter) {
      return it.phase != kLoop && it.out.space == kTotals && fits(it.out, depth * width) &&
             reads(a, depth) && lasts(a) && reads(b, RoundUp(width, kPanel)) && lasts(b);
    }
    if (it.op < kCopy) return writes(1) && reads(a, width);
    return writes(width) && std::all_of(it.in, it.in + Arity(it.op), [&](Operand at) {
             return (at.step == 0 || at.step == 1) && reads(at, at.step ? width : 1);
           });
  }

  Shape shape_;
  bool backward_;
  const std::int32_t* arrays_;  // The width of each input, and then of each output.
};

}  // namespace seqkit
