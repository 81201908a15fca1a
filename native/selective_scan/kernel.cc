// Mamba's selective scan. Channels are independent, so they are divided among the cores.
//
// It runs in blocks of steps, and within a block one SIMD vector of channels at a time. The
// backward pass recomputes a block's states from the checkpoint at the block's start.
#include "core/passes.h"
#include "core/sequences.h"
#include "core/total.h"

namespace seqkit {
namespace {

constexpr Index kBlock = 32;  // Blocks begin at multiples of this many slots.

struct Shape {
  Index rows, time, segments, channels, size, cores;

  Index slots() const { return rows * time; }
};

// The arguments, in the order of seqkit/rnn/selective_scan/native.py.
class Call : protected Shape {
 public:
  double work() const { return 32.0 * sequences_.tokens() * channels * size; }

 protected:
  Call(const Shape& shape, Arrays& arrays)
      : Shape(shape),
        sequences_(arrays.Next<std::int32_t>(slots(), kRequired), rows, time, segments),
        reset_(arrays.Next<std::uint8_t>(slots(), kOptional)),
        done_(arrays.Next<std::uint8_t>(slots(), kOptional)),
        queries_(Next(arrays, slots(), size, kRequired)),
        keys_(Next(arrays, slots(), size, kRequired)),
        values_(Next(arrays, slots(), channels, kRequired)),
        steps_(Next(arrays, slots(), channels, kRequired)),
        rates_(Next(arrays, size, channels, kRequired)),
        initial_(Next(arrays, segments * size, channels, kOptional)) {}

  static Matrix<float> Next(Arrays& arrays, Index count, Index width, Need need) {
    return {arrays.Next<float>(count * width, need), width};
  }

  Index parts() const { return std::min(cores, DivideUp(channels, kPanel)); }
  Index checkpoints() const { return DivideUp(slots(), kBlock) * size; }
  Range ChannelsOf(Index part) const { return Range{0, channels}.Part(part, parts(), kPanel); }
  bool IsReset(Index slot) const { return reset_ && reset_[slot]; }
  bool IsDone(Index slot) const { return done_ && done_[slot]; }

  // The slots of a sequence that share a block with this one.
  static Range BlockAt(Range sequence, Index slot) {
    const Index begin = slot / kBlock * kBlock;
    return Range{std::max(begin, sequence.begin), begin + kBlock}.Below(sequence.end);
  }

  void CopyState(Matrix<float> to, Matrix<float> from, Range range) const {
    for (Index n = 0; n < size; ++n) to[n].Copy(from[n], range);
  }

  // Runs one step for the vector of channels at `c`. It calls visit(n, old, decay, updated) for
  // each row n of the state.
  template <class At, class Visit>
  [[gnu::always_inline]] void Step(Index slot, At c, Vec* state, Visit visit) const {
    const Vec step = -steps_[slot][c], value = values_[slot][c];
    const float* keys = keys_[slot].data;
    const bool reset = IsReset(slot), done = IsDone(slot);
    for (Index n = 0; n < size; ++n) {
      const Vec old = reset ? Vec{} : state[n], decay = Exp(step * rates_[n][c]);
      const Vec updated = MultiplyAdd(decay, old, keys[n] * value);
      visit(n, old, decay, updated);
      state[n] = done ? Vec{} : updated;
    }
  }

  const Sequences sequences_;
  const std::uint8_t *reset_, *done_;
  const Matrix<float> queries_, keys_, values_, steps_, rates_, initial_;
};

class Forward : public Call {
 public:
  Forward(const Shape& shape, Arrays& arrays, Arena& arena)
      : Call(shape, arrays),
        y_(Next(arrays, slots(), channels, kRequired)),
        finals_(Next(arrays, segments * size, channels, kRequired)),
        checkpoints_(Next(arrays, checkpoints(), channels, kOptional)),
        scratch_(arena.Take<float>(parts(), size * kLanes)) {}

  void Run(Worker& worker) const {
    sequences_.ClearPadding(worker, y_);
    worker.ForEach(parts(), [&](Index part) {
      for (Index id = 0; id < segments; ++id)
        Sweep(id, ChannelsOf(part), reinterpret_cast<Vec*>(scratch_[part].data));
    });
  }

 private:
  [[gnu::flatten]] void Sweep(Index id, Range range, Vec* state) const {
    const Range sequence = sequences_[id];
    const Matrix<float> carried = finals_.From(id * size);
    CopyState(carried, initial_.From(id * size), range);
    for (Range block{0, sequence.begin}; block.end < sequence.end;) {
      block = BlockAt(sequence, block.end);
      if (block.begin % kBlock == 0) {
        CopyState(checkpoints_.From(block.begin / kBlock * size), carried, range);
      }
      ForVectors(range, [&](auto c) {
        for (Index n = 0; n < size; ++n) state[n] = carried[n][c];
        for (Index slot = block.begin; slot < block.end; ++slot) {
          const float* queries = queries_[slot].data;
          Vec y{};
          Step(slot, c, state, [&](Index n, Vec, Vec, Vec updated) { y += queries[n] * updated; });
          y_[slot].Set(c, y);
        }
        for (Index n = 0; n < size; ++n) carried[n].Set(c, state[n]);
      });
    }
  }

  const Matrix<float> y_, finals_, checkpoints_;
  const Matrix<float> scratch_;
};

class Backward : public Call {
 public:
  Backward(const Shape& shape, Arrays& arrays, Arena& arena)
      : Call(shape, arrays),
        checkpoints_(Next(arrays, checkpoints(), channels, kRequired)),
        d_y_(Next(arrays, slots(), channels, kOptional)),
        d_finals_(Next(arrays, segments * size, channels, kOptional)),
        d_queries_(arena, Next(arrays, slots(), size, kRequired).data, slots(), size, parts()),
        d_keys_(arena, Next(arrays, slots(), size, kRequired).data, slots(), size, parts()),
        d_values_(Next(arrays, slots(), channels, kRequired)),
        d_steps_(Next(arrays, slots(), channels, kRequired)),
        d_rates_(Next(arrays, size, channels, kRequired)),
        d_initial_(Next(arrays, segments * size, channels, kRequired)),
        entries_(arena.Take<Entry>(parts() * kBlock * size)),
        scratch_(arena.Take<float>(parts(), 2 * size * kLanes)) {}

  void Run(Worker& worker) const {
    sequences_.ClearPadding(worker, d_values_), sequences_.ClearPadding(worker, d_steps_);
    d_queries_.Clear(worker), d_keys_.Clear(worker);
    worker.ForEach(parts(), [&](Index part) {
      CopyState(d_rates_, {}, ChannelsOf(part));
      for (Index id = 0; id < segments; ++id) {
        const Range sequence = sequences_[id];
        CopyState(d_initial_.From(id * size), d_finals_.From(id * size), ChannelsOf(part));
        for (Range block{sequence.end, 0}; block.begin > sequence.begin;) {
          BlockBackward(id, block = BlockAt(sequence, block.begin - 1), part);
        }
      }
    });
    d_queries_.Finish(worker), d_keys_.Finish(worker);
  }

 private:
  // For one step and one row of the state. d_query and d_key are summed over the channels.
  struct Entry {
    Vec decayed, decay, d_query, d_key;
  };

  [[gnu::flatten]] void BlockBackward(Index id, Range block, Index part) const {
    const Matrix<Entry> entries{entries_ + part * kBlock * size, size};
    const Matrix<float> carried = d_initial_.From(id * size);
    const Matrix<float> start = block.begin % kBlock
                                    ? initial_.From(id * size)
                                    : checkpoints_.From(block.begin / kBlock * size);
    Vec *state = reinterpret_cast<Vec*>(scratch_[part].data), *d_rates = state + size;
    std::fill_n(entries.data, block.size() * size, Entry{});
    ForVectors(ChannelsOf(part), [&](auto c) {
      for (Index n = 0; n < size; ++n) state[n] = start[n][Index{c}];
      for (Index slot = block.begin; slot < block.end; ++slot) {
        Entry* at = entries[slot - block.begin].data;
        const Vec d_y = d_y_[slot][Index{c}];
        Step(slot, c, state, [&](Index n, Vec old, Vec decay, Vec updated) {
          at[n].decayed = decay * old, at[n].decay = decay, at[n].d_query += d_y * updated;
        });
      }
      for (Index n = 0; n < size; ++n) state[n] = carried[n][c], d_rates[n] = Vec{};
      for (Index slot = block.end - 1; slot >= block.begin; --slot) {
        StepBack(slot, c, entries[slot - block.begin].data, state, d_rates);
      }
      for (Index n = 0; n < size; ++n) {
        carried[n].Set(c, state[n]), d_rates_[n].Set(c, d_rates_[n][c] + d_rates[n]);
      }
    });
    for (Index i = 0; i < block.size() * size; ++i) {
      d_queries_[part][block.begin].data[i] = Sum(entries.data[i].d_query);
      d_keys_[part][block.begin].data[i] = Sum(entries.data[i].d_key);
    }
  }

  template <class At>
  void StepBack(Index slot, At c, Entry* at, Vec* d_state, Vec* d_rates) const {
    const Vec d_y = d_y_[slot][Index{c}], step = steps_[slot][c], value = values_[slot][c];
    const float *queries = queries_[slot].data, *keys = keys_[slot].data;
    const bool reset = IsReset(slot), done = IsDone(slot);
    Vec d_value{}, d_step{};
    for (Index n = 0; n < size; ++n) {
      const Vec d = (done ? Vec{} : d_state[n]) + queries[n] * d_y, d_log = d * at[n].decayed;
      at[n].d_key += d * value, d_value += d * keys[n];
      d_step -= d_log * rates_[n][c], d_rates[n] -= d_log * step;
      d_state[n] = reset ? Vec{} : d * at[n].decay;
    }
    d_values_[slot].Set(c, d_value), d_steps_[slot].Set(c, d_step);
  }

  const Matrix<float> checkpoints_, d_y_, d_finals_;
  const Total d_queries_, d_keys_;
  const Matrix<float> d_values_, d_steps_, d_rates_, d_initial_;
  Entry* const entries_;
  const Matrix<float> scratch_;
};

Shape ShapeOf(Attributes attributes) {
  const auto shape = attributes.As<Shape>();
  Require(shape.cores && shape.channels && shape.size);
  return shape;
}

}  // namespace

const int operation::kInterface = 1;

std::size_t operation::WorkspaceBytes(Attributes attributes, bool backward) {
  return (backward ? BytesFor<Backward, Shape> : BytesFor<Forward, Shape>)(ShapeOf(attributes));
}

void operation::Run(Attributes attributes, bool backward, Arrays& arrays,
                    const Resources& resources) {
  (backward ? RunPass<Backward, Shape> : RunPass<Forward, Shape>)(ShapeOf(attributes), arrays,
                                                                  resources);
}

}  // namespace seqkit
