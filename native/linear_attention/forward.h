// The forward pass. Vectors lie along a state's rows, so no sum crosses their lanes.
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
    sequences_.ForEach(worker, heads * strands(), [&](Index id, Index i) {
      Sweep(StrandOf(id, i), scratch_[worker.index()]);
    });
  }

 private:
  static constexpr int kWidth = kStrand / kLanes;
  using Vectors = Vec[kWidth];

  struct Scratch : Block {
    Scratch(const Shape& shape, Arena& arena)
        : Block(shape, arena), state{arena.Take<float>(shape.key_size * kStrand), kStrand} {}

    Matrix<float> state;
  };

  void Copy(Matrix<float> to, Matrix<float> from) const {
    for (Index k = 0; to.data && k < key_size; ++k) to[k].Copy(from[k]);
  }

  void Sweep(Strand strand, const Scratch& work) const {
    Copy(work.state, StateOf(initial_, strand));
    for (Index first = 0; first < Length(strand); first += kBlock) {
      Copy(CheckpointOf(checkpoints_, strand, first), work.state);
      const Range steps = Range{first, first + kBlock}.Below(Length(strand));
      Gather(strand, steps, work);
      for (Index t = 0; t < steps.size(); ++t) {
        const Index slot = Slot(strand, first + t);
        Prefetch(strand, first + t + kBlock);
        Prefetch(CheckpointOf(checkpoints_, strand, first + kBlock), t);
        if (IsCut(slot)) Copy(work.state, StateOf(reset_to_, strand));
        Step(strand, slot, t, work);
      }
    }
    Copy(StateOf(final_, strand), work.state);
  }

  [[gnu::noinline]] void Step(Strand strand, Index slot, Index t, const Scratch& work) const {
    const float *q = work.queries[t].data, *key = work.keys[t].data, *decay = work.decays[t].data;
    const Row<float> value = ByValue(values_, strand)[slot], y = ByValue(y_, strand)[slot];
    y.Prefetch();
    Vectors u, sums = {};
    Unrolled<kWidth>([&](int v) { u[v] = value[v * kLanes]; });
    if (delta) Correct(u, strand, slot, t, work);

    float* state = work.state.data;
#pragma GCC unroll 2
    for (Index k = 0; k < key_size; ++k, state += kStrand) {
      const Vec kept = Splat(decay[k]), written = Splat(key[k]), read = Splat(q[k]);
      Unrolled<kWidth>([&](int v) {
        const Vec next = MultiplyAdd(kept, Load(state + v * kLanes), written * u[v]);
        Store(state + v * kLanes, next);
        sums[v] = MultiplyAdd(read, next, sums[v]);
      });
    }
    Unrolled<kWidth>([&](int v) { y.Set(v * kLanes, sums[v]); });
  }

  // The delta rule: turns a value into beta times the error with which the state recalls it.
  [[gnu::always_inline]] void Correct(Vectors& u, Strand strand, Index slot, Index t,
                                      const Scratch& work) const {
    const Row<float> errors = ByValue(errors_, strand)[slot];
    const float *key = work.keys[t].data, *decay = work.decays[t].data;
    Vectors even = {}, odd = {};
    const auto recall = [&](Index k, Vectors& sums) __attribute__((always_inline)) {
      const Vec read = Splat(key[k]) * Splat(decay[k]);
      const float* state = work.state.data + k * kStrand;
      Unrolled<kWidth>(
          [&](int v) { sums[v] = MultiplyAdd(read, Load(state + v * kLanes), sums[v]); });
    };
    for (Index k = 0; k + 1 < key_size; k += 2) recall(k, even), recall(k + 1, odd);
    if (key_size % 2) recall(key_size - 1, even);
    const float beta = beta_[slot].data[strand.head];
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
