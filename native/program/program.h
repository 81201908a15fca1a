// One step of any cell, forward or backward, as seqkit/rnn/backends/native/program/assembly.py
// writes it.
//
// An instruction says what happens to one token, and is run for many at once. A program has no
// branches and no addresses that depend on data, so a check of its text keeps it within bounds.
#pragma once

#include <array>
#include <limits>

#include "core/operation.h"

namespace seqkit {

// Where numbers lie. The first four have a row for each token, and the others one for all.
enum Space : std::int32_t {
  kTile,    // Lasts from one product to the next.
  kLane,    // Lasts for a step. It begins with the state, which lasts for a run.
  kBlock,   // Lasts through all three phases.
  kRecord,  // What the forward pass leaves for the backward pass.
  kSums,    // What instructions add up over tokens. It joins the first of the totals.
  kShared,  // Weights and constants.
  kTotals,  // The weights' gradients.
  kSpaces,
};

// Only kStep goes in order of time. The others take a block of steps at once.
enum Phase : std::int32_t { kBefore, kStep, kAfter, kPhases };

// clang-format off
enum Op : std::int32_t {
  kRead,     // out = the token's row of input number `depth`.
  kWrite,    // The token's row of output number `depth` = in[0].
  kProduct,  // out = in[0] @ in[1], which is [depth, width], panel by panel.
  kOuter,    // out, which is [depth, width], += the outer product of in[0] and in[1].
  kSum, kLargest, kSmallest,  // One number from `width` of them.
  // The rest go element by element. Truth is 1, and falsehood 0.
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
  std::int32_t step;  // From one element to the next: 1, or 0 to repeat a number.
};

struct Instruction {
  Phase phase;
  Op op;
  std::int32_t width, depth;
  Operand out, in[3];

  bool IsProduct() const { return op == kProduct || op == kOuter; }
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

// A product, or all the instructions between two.
struct Stage {
  const Instruction *begin, *end;
};

class Program {
 public:
  // It throws unless each instruction stays in its spaces, and writes only what its task owns.
  Program(const Shape& shape, bool backward, const Instruction* text, const std::int32_t* arrays)
      : shape_(shape), backward_(backward), arrays_(arrays) {
    for (const Instruction* at = text; at < text + shape.instructions; ++at) {
      const bool ordered = at->phase >= (at == text ? kBefore : at[-1].phase);
      if (!ordered || at->phase >= kPhases || !IsSound(*at)) {
        throw std::invalid_argument("The program is not sound.");
      }
      std::vector<Stage>& own = stages[at->phase];
      if (own.empty() || at->IsProduct() || at[-1].IsProduct()) own.push_back({at, at});
      ++own.back().end;
      const Index size = Index{at->width} * (at->IsProduct() ? at->depth : kPanel);
      work += size;
      if (at->op == kProduct && at->phase == kStep) step_weights += size;
    }
  }

  std::array<std::vector<Stage>, kPhases> stages;
  double work = 0;  // For a token, in multiplications.
  Index step_weights = 0;

 private:
  bool IsSound(const Instruction& it) const {
    const auto fits = [&](Operand at, Index size) {
      return at.space >= 0 && at.space < kSpaces && at.offset >= 0 &&
             at.offset + size <= shape_.widths[at.space] &&
             (at.space != kLane || it.phase == kStep);
    };
    const auto reads = [&](Operand at, Index size) { return fits(at, size) && at.space < kTotals; };
    const auto writes = [&](Index size) {
      return fits(it.out, size) && it.out.space <= kSums && !(backward_ && it.out.space == kRecord);
    };
    const auto is_array = [&](Index first, Index count) {
      return it.depth < count && arrays_[first + it.depth] == it.width;
    };
    // A product's tasks are not those that own a tile or some sums.
    const auto lasts = [](Operand at) { return at.space != kTile && at.space != kSums; };
    const auto [a, b, c] = it.in;
    const Index width = it.width, depth = it.depth;

    if (it.op < 0 || it.op >= kOps || width < 1 || depth < it.IsProduct()) return false;
    if (it.op == kRead) return is_array(0, shape_.inputs) && writes(width);
    if (it.op == kWrite) return is_array(shape_.inputs, shape_.outputs) && reads(a, width);
    if (it.op == kProduct) {
      const bool apart = a.space != it.out.space || a.offset + depth <= it.out.offset ||
                         it.out.offset + width <= a.offset;
      return writes(width) && lasts(it.out) && reads(a, depth) && lasts(a) && apart &&
             b.space == kShared && fits(b, depth * RoundUp(width, kPanel));
    }
    if (it.op == kOuter) {
      return it.phase != kStep && it.out.space == kTotals && fits(it.out, depth * width) &&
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
