// Runs a program over the tokens of one Route, block by block, forward or backward in time.
#pragma once

#include "core/plan.h"
#include "core/product.h"
#include "core/team.h"
#include "program/arithmetic.h"

namespace seqkit {

// A call's arguments and results, in the order of seqkit/rnn/backends/native/program/launch.py.
struct Call : Shape {
  Call(const Shape& shape, bool is_backward, Arrays& arrays)
      : Shape(shape),
        backward(is_backward),
        batch{rows,
              time,
              segments,
              reverse != 0,
              arrays.Next<std::int32_t>(slots(), kRequired),
              arrays.Next<std::uint8_t>(slots(), kOptional),
              arrays.Next<std::uint8_t>(slots(), kOptional)},
        code(arrays.Next<Instruction>(instructions, kRequired)),
        sizes(arrays.Next<std::int32_t>(inputs + outputs, kRequired)) {
    const auto next = [&](Index count, Index width) {
      Require(width >= 0);
      return Matrix<float>{arrays.Next<float>(count * width, kRequired), width};
    };
    shared = next(1, widths[kShared]), entering = next(segments, state);
    for (Index i = 0; sizes && i < inputs; ++i) steps.push_back(next(slots(), sizes[i]));
    residuals = next(slots(), widths[kResiduals]);
    for (Index i = 0; sizes && i < outputs; ++i) steps.push_back(next(slots(), sizes[inputs + i]));
    leaving = next(segments, state), totals = next(1, widths[kTotals]);
  }

  Index most_tokens() const { return std::min<Index>(slots(), 2 * kMostLanes); }
  // Each route has totals of its own, which must be small compared with the residuals.
  Index most_routes() const {
    return widths[kShared] <= slots() * (widths[kLane] + widths[kResiduals]) / cores ? cores : 1;
  }

  bool backward;
  Batch batch;
  const Instruction* code;
  const std::int32_t* sizes;
  Matrix<float> shared, residuals, totals;
  Matrix<float> entering, leaving;   // The states, or in the backward pass their cotangents.
  std::vector<Matrix<float>> steps;  // The inputs, and then the outputs.
};

// The scratch memory of one task.
struct Scratch {
  Scratch(const Shape& shape, Arena& arena)
      : height(std::clamp<Index>(kTileFloats / (shape.widths[kTile] + 1), 1, 16)),
        tile(arena.Take<float>(height, shape.widths[kTile])),
        sums{arena.Take<float>(shape.widths[kSums]), shape.widths[kSums], 0} {}

  // A tile of this size stays in the L1 cache.
  static constexpr Index kTileFloats = 12288;
  Index height;
  Matrix<float> tile, sums;
};

class Sweep {
 public:
  struct Workspace {
    Workspace(const Call& call, Arena& arena)
        : lanes(arena.Take<float>(std::min(call.slots(), kMostLanes), call.widths[kLane])),
          block(arena.Take<float>(call.most_tokens(), call.widths[kBlock])) {}

    Matrix<float> lanes, block;
  };

  // Work is cut into a part for each Scratch, however many threads there are.
  struct Parts {
    const Scratch* scratch;
    Index count;
  };

  Sweep(const Call& call, const Program& program, const Route& route, Workspace work,
        Matrix<float> totals, Parts parts)
      : call_(call),
        program_(program),
        route_(route),
        work_(work),
        totals_(totals),
        parts_(parts) {}

  void Run(Worker& worker) const {
    for (Index i = 0, count = route_.blocks.size(); i < count; ++i) {
      const Range steps = route_.blocks[InOrder({0, count}, i)], tokens = route_.Tokens(steps);
      const Rows all{tokens.begin, tokens.begin, {0, tokens.size()}};
      worker.ForEach(1, [&](Index) { ForSums([](Row<float> sums) { sums.Clear(); }); });
      RunPhase(worker, parts_, kPrologue, all);
      Recur(worker, steps);
      RunPhase(worker, parts_, kEpilogue, all);
      worker.ForEach(1, [&](Index) {
        ForSums([&](Row<float> sums) { totals_.Columns(0, sums.width)[0].Add(sums); });
      });
    }
  }

 private:
  // Some tokens, counted from `first`, in the block that begins with token `block`.
  struct Rows {
    Index block, first;
    Range own;
  };

  Index InOrder(Range range, Index i) const {
    return call_.backward ? range.end - 1 - i : range.begin + i;
  }

  template <class Visit>
  void ForSums(Visit visit) const {
    for (Index i = 0; i < parts_.count; ++i) visit(parts_.scratch[i].sums[0]);
  }

  // Lanes are independent, so cores that take separate lanes need no synchronisation. But a matmul
  // of few rows is bound by reading its weights, and is faster if the cores split its columns.
  void Recur(Worker& worker, Range steps) const {
    const Range lanes{0, route_.Lanes(steps.begin)};
    const auto walk = [&](Worker& walker, Parts parts, Range own) {
      for (Index i = 0; i < steps.size(); ++i) Step(walker, parts, steps, InOrder(steps, i), own);
    };
    if (program_.step_weights > kCachedFloats && lanes.end < 2 * kFewestRows * parts_.count) {
      return walk(worker, parts_, lanes);
    }
    const Index count = std::min(parts_.count, lanes.end);
    worker.ForEach(count, [&](Index part) {
      Team only(1);
      Worker alone(only, 0);
      walk(alone, {parts_.scratch + part, 1}, lanes.Part(part, count));
    });
  }

  void Step(Worker& worker, Parts parts, Range steps, Index step, Range lanes) const {
    const Rows rows{route_.firsts[steps.begin], route_.firsts[step],
                    lanes.Below(route_.Lanes(step))};
    const Matrix<float> state = work_.lanes.Columns(0, call_.state);
    // Calls visit(lane, id) for each run that is at its first token, or else at its last.
    const auto at_ends = [&](bool first, auto visit) {
      worker.ForEach(1, [&](Index) {
        for (Index lane = rows.own.begin; lane < rows.own.end; ++lane) {
          const Token& token = route_.tokens[rows.first + lane];
          if (first ? token.first : token.last) visit(lane, first ? token.load : token.store);
        }
      });
    };
    PrefetchQueue prefetches;
    if (parts.count == 1) Queue(prefetches, call_.backward ? step - 1 : step + 1, lanes);
    at_ends(!call_.backward, [&](Index lane, Index id) { state[lane].Copy(call_.entering[id]); });
    RunPhase(worker, parts, kLoop, rows, parts.count == 1 ? &prefetches : nullptr);
    at_ends(call_.backward, [&](Index lane, Index id) { call_.leaving[id].Copy(state[lane]); });
  }

  // Queues prefetches of the rows of the caller's arrays that a step will need.
  void Queue(PrefetchQueue& prefetches, Index step, Range lanes) const {
    for (Index lane = lanes.begin; step >= 0 && lane < lanes.Below(route_.Lanes(step)).end;
         ++lane) {
      const Index token = route_.firsts[step] + lane;
      prefetches.Add(call_.residuals[route_.first_record + token]);
      for (const Matrix<float>& array : call_.steps) prefetches.Add(array[route_.Slot(token)]);
    }
  }

  void RunPhase(Worker& worker, Parts parts, Phase phase, Rows rows,
                PrefetchQueue* prefetches = nullptr) const {
    if (rows.own.size() == 0) return;
    for (const Stage stage : program_.stages[phase]) {
      worker.ForEach(parts.count, [&](Index part) {
        if (stage.begin->IsMatmul()) {
          return RunMatmul(*stage.begin, rows, part, parts.count, prefetches);
        }
        const Scratch& scratch = parts.scratch[part];
        const Range own = rows.own.Part(part, parts.count);
        for (Index row = own.begin; row < own.end; row += scratch.height) {
          RunTile(stage, {rows.block, rows.first, Range{row, row + scratch.height}.Below(own.end)},
                  scratch);
        }
      });
    }
  }

  Frame FrameOf(Rows rows) const {
    const Index token = rows.first + rows.own.begin;
    Frame frame;
    frame.spaces[kLane] = work_.lanes.From(std::min(rows.own.begin, kMostLanes - 1));
    frame.spaces[kBlock] = work_.block.From(token - rows.block);
    frame.spaces[kResiduals] = call_.residuals.From(route_.first_record + token);
    frame.spaces[kShared] = {call_.shared.data, call_.shared.width, 0};
    return frame;
  }

  void RunTile(Stage stage, Rows rows, const Scratch& scratch) const {
    Frame frame = FrameOf(rows);
    frame.spaces[kTile] = scratch.tile, frame.spaces[kSums] = scratch.sums;
    const Token* tokens = &route_.tokens[rows.first + rows.own.begin];
    const Index count = rows.own.size();
    for (const Instruction* it = stage.begin; it < stage.end; ++it) {
      if (it->op == kRead) {
        const Matrix<float> to = frame.At(it->out, it->width), from = call_.steps[it->depth];
        for (Index i = 0; i < count; ++i) to[i].Copy(from[tokens[i].slot]);
      } else if (it->op == kWrite) {
        const Matrix<float> to = call_.steps[call_.inputs + it->depth];
        for (Index i = 0; i < count; ++i) to[tokens[i].slot].Copy(frame.At(it->in[0], to.width)[i]);
      } else {
        arithmetic::Run(*it, frame, count);
      }
    }
  }

  void RunMatmul(const Instruction& it, Rows rows, Index part, Index parts,
                 PrefetchQueue* prefetches) const {
    const Frame frame = FrameOf(rows);
    const Matrix<float> left = frame.At(it.in[0], it.depth), right = frame.At(it.in[1], it.width);
    const Range tokens{0, rows.own.size()}, columns = Range{0, it.width}.Part(part, parts, kPanel);
    if (it.op == kMatmul) {
      const Panels<float> weights{right.data, it.depth};
      Multiply(left, weights, frame.At(it.out, it.width), tokens, columns, prefetches);
    } else {
      Multiply(Left::Transposed(left), InPlace(right, tokens),
               {totals_.data + it.out.offset, it.width}, {0, it.depth}, columns, nullptr,
               /*add=*/true);
    }
  }

  const Call& call_;
  const Program& program_;
  const Route& route_;
  const Workspace work_;
  const Matrix<float> totals_;
  const Parts parts_;
};

}  // namespace seqkit
