// The forward pass. SIMD vectors lie along a state's rows, so it needs no horizontal sums.
#pragma once

#include "linear_attention/call.h"

namespace seqkit {

class Forward : public Call {
 public:
  Forward(const Shape& shape, Arrays& arrays, Arena& arena)
      : Call(shape, arrays),
        y_(Steps(arrays, heads * value_size, kRequired)),
        final_(States(arrays)),
        errors_(Steps(arrays, heads * value_size, kOptional)),
        checkpoints_(Checkpoints(arrays)),
        scratch_(ForEachCore<Scratch>(shape, arena)) {}

  void Run(Worker& worker) const {
    sequences_.ClearPadding(worker, y_);
    sequences_.ForEach(worker, heads * stripes(), [&](Index id, Index i) {
      Sweep(StripeOf(id, i), scratch_[worker.index()]);
    });
  }

 private:
  static constexpr int kWidth = kStripe / kLanes;
  using Vectors = Vec[kWidth];

  struct Scratch : Block {
    Scratch(const Shape& shape, Arena& arena)
        : Block(shape, arena), state{arena.Take<float>(shape.key_size * kStripe), kStripe} {}

    Matrix<float> state;
  };

  void Copy(Matrix<float> to, Matrix<float> from) const {
    for (Index k = 0; to.data && k < key_size; ++k) to[k].Copy(from[k]);
  }

  void Sweep(Stripe stripe, const Scratch& work) const {
    Copy(work.state, StateOf(initial_, stripe));
    for (Index first = 0; first < Length(stripe); first += kBlock) {
      Copy(CheckpointOf(checkpoints_, stripe, first), work.state);
      const Range steps = Range{first, first + kBlock}.Below(Length(stripe));
      Gather(stripe, steps, work);
      for (Index t = 0; t < steps.size(); ++t) {
        const Index slot = Slot(stripe, first + t);
        Prefetch(stripe, first + t + kBlock);
        Prefetch(CheckpointOf(checkpoints_, stripe, first + kBlock), t);
        if (IsCut(slot)) Copy(work.state, StateOf(reset_to_, stripe));
        Step(stripe, slot, t, work);
      }
    }
    Copy(StateOf(final_, stripe), work.state);
  }

  [[gnu::noinline]] void Step(Stripe stripe, Index slot, Index t, const Scratch& work) const {
    const float *q = work.queries[t].data, *key = work.keys[t].data, *decay = work.decays[t].data;
    const Row<float> value = ByValue(values_, stripe)[slot], y = ByValue(y_, stripe)[slot];
    y.Prefetch();
    Vectors u, sums = {};
    Unrolled<kWidth>([&](int v) { u[v] = value[v * kLanes]; });
    if (delta) ApplyDeltaRule(u, stripe, slot, t, work);

    float* state = work.state.data;
#pragma GCC unroll 2
    for (Index k = 0; k < key_size; ++k, state += kStripe) {
      const Vec kept = Splat(decay[k]), written = Splat(key[k]), read = Splat(q[k]);
      Unrolled<kWidth>([&](int v) {
        const Vec next = MultiplyAdd(kept, Load(state + v * kLanes), written * u[v]);
        Store(state + v * kLanes, next);
        sums[v] = MultiplyAdd(read, next, sums[v]);
      });
    }
    Unrolled<kWidth>([&](int v) { y.Set(v * kLanes, sums[v]); });
  }

  // The delta rule: replaces u with beta * (u - S.T @ k), where S is the decayed state.
  [[gnu::always_inline]] void ApplyDeltaRule(Vectors& u, Stripe stripe, Index slot, Index t,
                                             const Scratch& work) const {
    const Row<float> errors = ByValue(errors_, stripe)[slot];
    const float *key = work.keys[t].data, *decay = work.decays[t].data;
    Vectors even = {}, odd = {};
    const auto recall = [&](Index k, Vectors& sums) __attribute__((always_inline)) {
      const Vec read = Splat(key[k]) * Splat(decay[k]);
      const float* state = work.state.data + k * kStripe;
      Unrolled<kWidth>(
          [&](int v) { sums[v] = MultiplyAdd(read, Load(state + v * kLanes), sums[v]); });
    };
    for (Index k = 0; k + 1 < key_size; k += 2) recall(k, even), recall(k + 1, odd);
    if (key_size % 2) recall(key_size - 1, even);
    const float beta = beta_[slot].data[stripe.head];
    Unrolled<kWidth>([&](int v) {
      const Vec error = u[v] - (even[v] + odd[v]);
      errors.Set(v * kLanes, error);
      u[v] = beta * error;
    });
  }

  const Matrix<float> y_;
  float* final_;
  const Matrix<float> errors_;
  float* checkpoints_;
  const std::vector<Scratch> scratch_;
};

}  // namespace seqkit
