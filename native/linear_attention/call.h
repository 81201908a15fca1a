// One call of linear_attention, and what its two passes share.
//
// This is the recurrent form, one step at a time: on a CPU, the chunkwise form saves no arithmetic.
// The columns of a state are independent, so a task runs one stripe (a few columns of one head)
// through a whole sequence, and the stripe's state stays in the L1 cache.
#pragma once

#include "core/passes.h"
#include "core/sequences.h"

namespace seqkit {

inline constexpr Index kStripe = 32;  // In columns.
// The forward pass checkpoints the state every kBlock steps. A block's states fit the L2 cache.
inline constexpr Index kBlock = 32;

struct Shape {
  Index rows, time, segments, heads, key_heads, key_size, value_size;
  Index decays;  // Log-decays per head: 0, 1 or key_size.
  Index delta, reverse, cores;

  Index slots() const { return rows * time; }
  Index group_size() const { return heads / key_heads; }
  Index stripes() const { return DivideUp(value_size, kStripe); }  // Per head.
  Index padded_keys() const { return RoundUp(key_size, 2 * kLanes); }
};

struct Stripe {
  Index id, head, key_head;
  Range columns;
};

// The inputs of one stripe for one block of steps. Each row is padded with zeros.
struct Block {
  Block(const Shape& shape, Arena& arena)
      : queries(arena.Take<float>(kBlock, shape.padded_keys())),
        keys(arena.Take<float>(kBlock, shape.padded_keys())),
        decays(arena.Take<float>(kBlock, shape.padded_keys())) {}

  Matrix<float> queries, keys, decays;
};

// The arguments, in the order of seqkit/rnn/linear_attention/native.py. A null array reads as
// zeros.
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
  // A sequence's first block needs no checkpoint, so checkpoints are at least kBlock slots apart.
  float* Checkpoints(Arrays& arrays) const { return States(arrays, DivideUp(slots(), kBlock)); }

  Stripe StripeOf(Index id, Index i) const {
    const Index first = i % stripes() * kStripe;
    const Index head = i / stripes();
    return {id, head, head / group_size(), Range{first, first + kStripe}.Below(value_size)};
  }

  Index Length(Stripe stripe) const { return sequences_[stripe.id].size(); }
  Index Slot(Stripe stripe, Index step) const {
    const Range range = sequences_[stripe.id];
    return reverse ? range.end - 1 - step : range.begin + step;
  }
  bool IsCut(Index slot) const { return cut_ && cut_[slot]; }

  // A stripe's part of its sequence's state, [key_size, columns].
  Matrix<float> StateOf(float* states, Stripe stripe) const {
    return Matrix<float>{states, value_size}
        .From((stripe.id * heads + stripe.head) * key_size)
        .Columns(stripe.columns.begin, stripe.columns.size());
  }

  // A stripe's part of the checkpoint before a block, stored contiguously. The first block has
  // none.
  Matrix<float> CheckpointOf(float* states, Stripe stripe, Index first) const {
    if (!states || first <= 0 || first >= Length(stripe)) return {};
    const Index head = Slot(stripe, first) / kBlock * heads + stripe.head;
    return {states + (head * value_size + stripe.columns.begin) * key_size, stripe.columns.size()};
  }

  // A stripe's part of an array that is shaped like the values, the keys or the decays.
  Matrix<float> ByValue(Matrix<float> steps, Stripe stripe) const {
    return steps.Columns(stripe.head * value_size + stripe.columns.begin, stripe.columns.size());
  }
  Matrix<float> ByKey(Matrix<float> steps, Stripe stripe) const {
    return steps.Columns(stripe.key_head * key_size, key_size);
  }
  Matrix<float> ByDecay(Matrix<float> steps, Stripe stripe) const {
    return steps.Columns(stripe.head * decays, decays);
  }

  [[gnu::noinline]] void Gather(Stripe stripe, Range steps, const Block& block) const {
    for (Index t = 0; t < steps.size(); ++t) {
      const Index slot = Slot(stripe, steps.begin + t);
      const Row<float> q = ByKey(queries_, stripe)[slot], k = ByKey(keys_, stripe)[slot];
      const Row<float> log_decay = ByDecay(log_decay_, stripe)[slot];
      const Vec by_head = Exp(Splat(decays ? log_decay.data[0] : 0));
      for (Index i = 0; i < padded_keys(); i += kLanes) {
        block.queries[t].Set(Whole{i}, q[i]), block.keys[t].Set(Whole{i}, k[i]);
        block.decays[t].Set(Whole{i}, decays > 1 ? Exp(log_decay[i]) : by_head);
      }
    }
  }

  // Prefetches the inputs that Gather will read for a step, if that step exists.
  void Prefetch(Stripe stripe, Index step) const {
    if (step < 0 || step >= Length(stripe)) return;
    const Index slot = Slot(stripe, step);
    ByKey(queries_, stripe)[slot].Prefetch(), ByKey(keys_, stripe)[slot].Prefetch();
    ByDecay(log_decay_, stripe)[slot].Prefetch(), ByValue(values_, stripe)[slot].Prefetch();
  }

  // Prefetches part `t` of a checkpoint that is divided into kBlock parts.
  void Prefetch(Matrix<float> checkpoint, Index t) const {
    const Range range = Range{0, key_size * checkpoint.width}.Part(t, kBlock);
    Row<float>{checkpoint.data + range.begin, range.size()}.Prefetch();
  }

  const Sequences sequences_;
  const std::uint8_t* cut_;  // Where the state becomes reset_to, before the step.
  const Matrix<float> queries_, keys_, values_, log_decay_, beta_;
  float *initial_, *reset_to_;
};

}  // namespace seqkit
