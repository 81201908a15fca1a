// The backward pass. It recomputes each block's states from a checkpoint, then runs them backwards.
//
// Most of its sums are over a state's columns, so here states are transposed. With P the state
// before a step, G the gradient of the one after it, and u what the step writes:
//
//   dS = G + outer(q, dy)           du = dS.T @ k           dv = du, or beta * du
//   dD = dS, or dS - outer(k, dv)   dP = decay * dD         d log_decay = sum(dP * P)
//
// d log_decay could be a running sum that needs no states, but that sum cancels catastrophically
// if a decay is strong.
#pragma once

#include "core/total.h"
#include "linear_attention/call.h"

namespace seqkit {

class Backward : public Call {
 public:
  Backward(const Shape& shape, Arrays& arrays, Arena& arena)
      : Call(shape, arrays),
        errors_(Steps(arrays, heads * value_size * delta, kRequired)),
        checkpoints_(Checkpoints(arrays)),
        d_y_(Steps(arrays, heads * value_size, kOptional)),
        d_final_(States(arrays)),
        d_queries_(Summed(arrays, arena, queries_)),
        d_keys_(Summed(arrays, arena, keys_)),
        d_values_(Steps(arrays, heads * value_size, kOptional)),
        d_log_decay_(Summed(arrays, arena, log_decay_)),
        d_beta_(Summed(arrays, arena, beta_)),
        d_initial_(States(arrays)),
        d_reset_to_(States(arrays)),
        scratch_(ForEachCore<Scratch>(shape, arena)) {
    Require(!queries_.data || !slots() || checkpoints_);
  }

  void Run(Worker& worker) const {
    const auto totals = {&d_queries_, &d_keys_, &d_log_decay_, &d_beta_};
    for (const Total* total : totals) total->Clear(worker);
    sequences_.ClearPadding(worker, d_values_);
    sequences_.ForEach(worker, key_heads * parts(), [&](Index id, Index task) {
      const Index each = group_size() * stripes(), first = task / parts() * each,
                  part = task % parts();
      const Range range = Range{first, first + each}.Part(part, parts());
      for (Index i = range.begin; i < range.end; ++i) {
        Sweep(StripeOf(id, i), part, scratch_[worker.index()]);
      }
    });
    for (const Total* total : totals) total->Finish(worker);
  }

 private:
  struct Scratch : Block {
    Scratch(const Shape& shape, Arena& arena) : Block(shape, arena) {
      const auto take_states = [&](Index count) {
        return Matrix<float>{arena.Take<float>(count * kStripe * shape.padded_keys()),
                             shape.padded_keys()};
      };
      states = take_states(kBlock), restart = take_states(1);
      d_state = take_states(1), d_restart = take_states(1);
      for (auto* each : {&written, &errors, &d_y}) *each = arena.Take<float>(kBlock, kStripe);
    }

    Matrix<float> states, restart, d_state, d_restart;  // Each [kStripe, padded_keys].
    Matrix<float> written, errors, d_y;                 // For each step of a block.
  };

  // The stripes of one key head add to the same gradients. They are split into only as many tasks
  // as keep every core busy, and each task has its own partial sums.
  Index parts() const { return std::min(group_size() * stripes(), DivideUp(cores, key_heads)); }

  Total Summed(Arrays& arrays, Arena& arena, Matrix<float> like) const {
    return {arena, Steps(arrays, like.width, kOptional).data, slots(), like.width, parts()};
  }

  [[gnu::noinline]] void LoadTransposed(Matrix<float> transposed, Matrix<float> state) const {
    Row<float>{transposed.data, kStripe * padded_keys()}.Clear();
    if (state.data) Transpose(transposed, state, key_size);
  }

  void StoreTransposed(Matrix<float> state, Matrix<float> transposed) const {
    if (state.data) Transpose(state, transposed.Columns(0, key_size), state.width);
  }

  void Sweep(Stripe stripe, Index part, const Scratch& work) const {
    LoadTransposed(work.d_state, StateOf(d_final_, stripe));
    if (cut_) LoadTransposed(work.restart, StateOf(reset_to_, stripe));
    if (d_reset_to_) LoadTransposed(work.d_restart, {});
    for (Index first = RoundUp(Length(stripe), kBlock) - kBlock; first >= 0; first -= kBlock) {
      const Range steps = Range{first, first + kBlock}.Below(Length(stripe));
      Gather(stripe, steps, work);
      Recompute(stripe, steps, work);
      for (Index t = steps.size() - 1; t >= 0; --t) {
        const Index slot = Slot(stripe, first + t);
        Prefetch(stripe, first + t - kBlock);
        Prefetch(CheckpointOf(checkpoints_, stripe, first - kBlock), t);
        if (first) {
          const Index earlier = Slot(stripe, first + t - kBlock);
          ByValue(d_y_, stripe)[earlier].Prefetch(), ByValue(errors_, stripe)[earlier].Prefetch();
        }
        delta ? Step<true>(stripe, part, slot, t, work) : Step<false>(stripe, part, slot, t, work);
        if (!IsCut(slot)) continue;
        const Row<float> d_state{work.d_state.data, kStripe * padded_keys()};
        if (d_reset_to_) Row<float>{work.d_restart.data, d_state.width}.Add(d_state);
        d_state.Clear();
      }
    }
    StoreTransposed(StateOf(d_initial_, stripe), work.d_state);
    StoreTransposed(StateOf(d_reset_to_, stripe), work.d_restart);
  }

  Matrix<float> Before(Index slot, Index t, const Scratch& work) const {
    return IsCut(slot) ? work.restart : work.states.From(t * kStripe);
  }

  // Recomputes what each step of a block wrote, and the state before each step.
  [[gnu::noinline]] void Recompute(Stripe stripe, Range steps, const Scratch& work) const {
    for (Index t = 0; t < steps.size(); ++t) {
      const Index slot = Slot(stripe, steps.begin + t);
      const Row<float> source = ByValue(delta ? errors_ : values_, stripe)[slot];
      const float beta = delta ? beta_[slot].data[stripe.head] : 1;
      for (Index v = 0; v < kStripe; v += kLanes) {
        work.errors[t].Set(Whole{v}, source[v]), work.written[t].Set(Whole{v}, beta * source[v]);
        work.d_y[t].Set(Whole{v}, ByValue(d_y_, stripe)[slot][v]);
      }
    }
    const Index width = padded_keys(), count = stripe.columns.size();
    LoadTransposed(work.states, steps.begin ? CheckpointOf(checkpoints_, stripe, steps.begin)
                                            : StateOf(initial_, stripe));
    for (Index t = 0; t + 1 < steps.size(); ++t) {
      const Row<float> u = work.written[t], key = work.keys[t], decay = work.decays[t];
      for (Index first = 0; first < width; first += 2 * kLanes) {
        const auto at = [&](int i) { return Whole{first + i * kLanes}; };
        const Vec keys[2] = {key[at(0)], key[at(1)]}, kept[2] = {decay[at(0)], decay[at(1)]};
        const float* before = Before(Slot(stripe, steps.begin + t), t, work).data + first;
        float* after = work.states.From((t + 1) * kStripe).data + first;
#pragma GCC unroll 2
        for (Index v = 0; v < count; ++v, before += width, after += width) {
          const Vec written = Splat(u.data[v]);
          Unrolled<2>([&](int i) {
            Store(after + i * kLanes,
                  MultiplyAdd(kept[i], Load(before + i * kLanes), keys[i] * written));
          });
        }
      }
    }
  }

  template <bool kDelta>
  [[gnu::noinline]] void Step(Stripe stripe, Index part, Index slot, Index t,
                              const Scratch& work) const {
    const Row<float> q = work.queries[t], key = work.keys[t], decay = work.decays[t];
    const Row<float> u = work.written[t], d_y = work.d_y[t];
    const Row<float> d_query = ByKey(d_queries_[part], stripe)[slot];
    const Row<float> d_key = ByKey(d_keys_[part], stripe)[slot];
    const Row<float> d_decay = ByDecay(d_log_decay_[part], stripe)[slot];
    const Row<float> d_value = ByValue(d_values_, stripe)[slot];
    const Index width = padded_keys(), count = stripe.columns.size();
    d_query.Prefetch(), d_key.Prefetch(), d_decay.Prefetch(), d_value.Prefetch();

    alignas(kLine) float d_v[kStripe];
    RowsTimes(work.d_state, key, d_v);
    const float overlap = Dot(q, key), direct = Dot(u, d_y);
    for (Index v = 0; v < kStripe; ++v) d_v[v] += overlap * d_y.data[v];
    if (kDelta) {
      const float d_beta = Dot({d_v, count}, work.errors[t]);
      if (d_beta_[part].data) d_beta_[part][slot].data[stripe.head] += d_beta;
      for (float& each : d_v) each *= beta_[slot].data[stripe.head];
    }

    Vec by_head{};
    for (Index first = 0; first < width; first += 2 * kLanes) {
      const auto at = [&](int i) { return Whole{first + i * kLanes}; };
      const Vec qs[2] = {q[at(0)], q[at(1)]}, decays_here[2] = {decay[at(0)], decay[at(1)]};
      const Vec keys[2] = {key[at(0)], key[at(1)]};
      Vec read[2] = {}, wrote[2] = {}, recalled[2] = {}, kept[2] = {};
      const float* before = Before(slot, t, work).data + first;
      float* d_state = work.d_state.data + first;
      for (Index v = 0; v < count; ++v, before += width, d_state += width) {
        const Vec d_out = Splat(d_y.data[v]), written = Splat(u.data[v]), d_in = Splat(d_v[v]);
        Unrolled<2>([&](int i) {
          const Vec p = Load(before + i * kLanes);
          Vec d = MultiplyAdd(qs[i], d_out, Load(d_state + i * kLanes));
          read[i] = MultiplyAdd(p, d_out, read[i]);
          wrote[i] = MultiplyAdd(d, written, wrote[i]);
          if (kDelta) recalled[i] = MultiplyAdd(p, d_in, recalled[i]);
          if (kDelta) d = MultiplyAdd(-keys[i], d_in, d);
          d *= decays_here[i];
          kept[i] = MultiplyAdd(d, p, kept[i]);
          Store(d_state + i * kLanes, d);
        });
      }
      Unrolled<2>([&](int i) {
        const Index k = at(i);
        d_query.Set(k, d_query[k] + (decays_here[i] * read[i] + direct * keys[i]));
        d_key.Set(k, d_key[k] + (kDelta ? wrote[i] - decays_here[i] * recalled[i] : wrote[i]));
        if (decays > 1) d_decay.Set(k, d_decay[k] + kept[i]);
        by_head += kept[i];
      });
    }
    if (d_decay.width == 1) d_decay.data[0] += Sum(by_head);
    d_value.Copy(Row<float>{d_v, kStripe});
  }

  static void RowsTimes(Matrix<float> rows, Row<float> key, float* out) {
    for (Index first = 0; first < kStripe; first += 8) {
      Vec sums[8] = {};
      const float* row = rows.data + first * rows.stride;
      for (Index k = 0; k < rows.width; k += kLanes) {
        Unrolled<8>([&](int i) {
          sums[i] = MultiplyAdd(Load(row + i * rows.stride + k), key[Whole{k}], sums[i]);
        });
      }
      const Quad both[2] = {Sums(sums), Sums(sums + 4)};
      std::memcpy(out + first, both, sizeof both);
    }
  }

  const Matrix<float> errors_;
  float* checkpoints_;
  const Matrix<float> d_y_;
  float* d_final_;
  const Total d_queries_, d_keys_;
  const Matrix<float> d_values_;
  const Total d_log_decay_, d_beta_;
  float *d_initial_, *d_reset_to_;
  const std::vector<Scratch> scratch_;
};

}  // namespace seqkit
