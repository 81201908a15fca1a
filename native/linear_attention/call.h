// One call of linear_attention, and what its two passes share.
//
// Steps are taken one by one: on a CPU, chunks of products save no arithmetic. No column of a state
// depends on another, so a task takes one *strand*, a few columns of one head, through a whole
// sequence, and its state stays in the first cache.
#pragma once

#include "core/passes.h"
#include "core/sequences.h"

namespace seqkit {

inline constexpr Index kStrand = 32;  // In columns.
// The steps between the states that the forward pass keeps. Those of a block fit the second cache.
inline constexpr Index kBlock = 32;

struct Shape {
  Index rows, time, segments, heads, key_heads, key_size, value_size;
  Index decays;  // For each head: none, one, or key_size.
  Index delta, reverse, cores;

  Index slots() const { return rows * time; }
  Index shared() const { return heads / key_heads; }
  Index strands() const { return DivideUp(value_size, kStrand); }  // Of each head.
  Index padded_keys() const { return RoundUp(key_size, 2 * kLanes); }
};

struct Strand {
  Index id, head, key_head;
  Range columns;
};

// What a strand reads in a block, with zeros past the end of each row.
struct Block {
  Block(const Shape& shape, Arena& arena)
      : queries(arena.Take<float>(kBlock, shape.padded_keys())),
        keys(arena.Take<float>(kBlock, shape.padded_keys())),
        decays(arena.Take<float>(kBlock, shape.padded_keys())) {}

  Matrix<float> queries, keys, decays;
};

// The arguments, in the order of seqkit/rnn/linear_attention/native.py. A null array reads as zeros.
class Call : protected Shape {
 public:
  double work() const { return 4.0 * sequences_.tokens() * heads * key_size * value_size; }

 protected:
  Call(const Shape& shape, Arrays& arrays)
      : Shape(shape),
        sequences_(arrays.Next<std::int32_t>(slots(), kRequired), rows, time, segments),
        cut_(arrays.Next<std::uint8_t>(slots(), kOptional)),
        queries_(Steps(arrays, key_heads * key_size, kRequired)),
        keys_(Steps(arrays, key_heads * key_size, kRequired)),
        values_(Steps(arrays, heads * value_size, kRequired)),
        log_decay_(Steps(arrays, heads * decays, kRequired)),
        beta_(Steps(arrays, heads * delta, kRequired)),
        initial_(States(arrays)),
        reset_to_(States(arrays)) {}

  Matrix<float> Steps(Arrays& arrays, Index width, Need need) const {
    return {arrays.Next<float>(slots() * width, need), width};
  }
  float* States(Arrays& arrays, Index count) const {
    return arrays.Next<float>(count * heads * key_size * value_size, kOptional);
  }
  float* States(Arrays& arrays) const { return States(arrays, segments); }
  // A sequence's first block needs none, so no two that are kept are within kBlock slots.
  float* Checkpoints(Arrays& arrays) const { return States(arrays, DivideUp(slots(), kBlock)); }

  Strand StrandOf(Index id, Index i) const {
    const Index first = i % strands() * kStrand;
    const Index head = i / strands();
    return {id, head, head / shared(), Range{first, first + kStrand}.Below(value_size)};
  }

  Index Length(Strand strand) const { return sequences_[strand.id].size(); }
  Index Slot(Strand strand, Index step) const {
    const Range own = sequences_[strand.id];
    return reverse ? own.end - 1 - step : own.begin + step;
  }
  bool IsCut(Index slot) const { return cut_ && cut_[slot]; }

  // A strand's part of its sequence's state, [key_size, columns].
  Matrix<float> StateOf(float* states, Strand strand) const {
    return Matrix<float>{states, value_size}
        .From((strand.id * heads + strand.head) * key_size)
        .Columns(strand.columns.begin, strand.columns.size());
  }

  // The same of the state before a block, in one piece. The first block has none.
  Matrix<float> CheckpointOf(float* states, Strand strand, Index first) const {
    if (!states || first <= 0 || first >= Length(strand)) return {};
    const Index head = Slot(strand, first) / kBlock * heads + strand.head;
    return {states + (head * value_size + strand.columns.begin) * key_size, strand.columns.size()};
  }

  // Its part of an array that is shaped like the values, the keys or the decays.
  Matrix<float> ByValue(Matrix<float> steps, Strand strand) const {
    return steps.Columns(strand.head * value_size + strand.columns.begin, strand.columns.size());
  }
  Matrix<float> ByKey(Matrix<float> steps, Strand strand) const {
    return steps.Columns(strand.key_head * key_size, key_size);
  }
  Matrix<float> ByDecay(Matrix<float> steps, Strand strand) const {
    return steps.Columns(strand.head * decays, decays);
  }

  [[gnu::noinline]] void Gather(Strand strand, Range steps, const Block& block) const {
    for (Index t = 0; t < steps.size(); ++t) {
      const Index slot = Slot(strand, steps.begin + t);
      const Row<float> q = ByKey(queries_, strand)[slot], k = ByKey(keys_, strand)[slot];
      const Row<float> log_decay = ByDecay(log_decay_, strand)[slot];
      const Vec by_head = Exp(Splat(decays ? log_decay.data[0] : 0));
      for (Index i = 0; i < padded_keys(); i += kLanes) {
        block.queries[t].Set(Whole{i}, q[i]), block.keys[t].Set(Whole{i}, k[i]);
        block.decays[t].Set(Whole{i}, decays > 1 ? Exp(log_decay[i]) : by_head);
      }
    }
  }

  // Fetches what Gather will read of a step, if there is such a step.
  void Prefetch(Strand strand, Index step) const {
    if (step < 0 || step >= Length(strand)) return;
    const Index slot = Slot(strand, step);
    ByKey(queries_, strand)[slot].Prefetch(), ByKey(keys_, strand)[slot].Prefetch();
    ByDecay(log_decay_, strand)[slot].Prefetch(), ByValue(values_, strand)[slot].Prefetch();
  }

  // Fetches part `t` of a checkpoint's kBlock.
  void Prefetch(Matrix<float> checkpoint, Index t) const {
    const Range own = Range{0, key_size * checkpoint.width}.Part(t, kBlock);
    Row<float>{checkpoint.data + own.begin, own.size()}.Prefetch();
  }

  const Sequences sequences_;
  const std::uint8_t* cut_;  // Where the state becomes reset_to, before the step.
  const Matrix<float> queries_, keys_, values_, log_decay_, beta_;
  float *initial_, *reset_to_;
};

}  // namespace seqkit
