// What the forward and the backward pass share: their sizes, and how work is cut into tasks.
#pragma once

#include "cells.h"
#include "plan.h"
#include "product.h"
#include "team.h"

namespace seqkit {

// The least work, in multiplications, that is worth waking a thread for,
inline constexpr Index kWorkForThread = 1 << 21;
// and the least that is worth a stage of its own in every step.
inline constexpr Index kWorkForStage = 1 << 15;
// A product of fewer rows than this takes as long, since it waits for its weights.
inline constexpr Index kFewestRows = 4;

// A task: some lanes or tokens, by some hidden units.
struct Patch {
  Range rows, units;
};

struct Grid {
  Patch whole;
  Index row_parts, unit_parts;

  Index size() const { return row_parts * unit_parts; }
  Patch operator[](Index i) const {
    return {whole.rows.Part(i / unit_parts, row_parts),
            whole.units.Part(i % unit_parts, unit_parts, kPanel)};
  }
};

struct Sizes : Shape {
  explicit Sizes(const Shape& shape) : Shape(shape) {}

  // Each gate takes a *plane* of whole panels in the workspace.
  const Index plane = RoundUp(hidden, kPanel), padded_inputs = RoundUp(inputs, kPanel);
  const Index most_lanes = std::min(slots(), kMostLanes);
  const Index most_tokens = std::min(slots(), kBlockTokens);
  const Range units{0, hidden};

  template <class T>
  Matrix<T> Plane(Matrix<T> planes, Index gate) const {
    return planes.Columns(gate * plane, hidden);
  }

  // The same for the caller's arrays, which have no room between their gates.
  template <class T>
  Matrix<T> Gate(T* array, Index gate, Index count) const {
    return Matrix<T>{array, count * hidden}.Columns(gate * hidden, hidden);
  }
};

class Pass : protected Sizes {
 public:
  explicit Pass(const Layer& layer) : Sizes(layer), layer_(layer), plan_(layer) {}

  Index WorkersFor(Index threads) const {
    const Index rows = std::max<Index>(plan_.tokens.size(), kFewestRows);
    const double work = 1.0 * rows * (inputs + hidden) * gates() * hidden;
    return std::clamp<double>(work / kWorkForThread, 1, std::max<Index>(threads, 1));
  }

 protected:
  // Cuts a product that has no order in time into a few tasks for each worker.
  static Grid Spread(const Worker& worker, Index rows, Index columns) {
    const Index tasks = worker.team_size() == 1 ? 1 : 4 * worker.team_size();
    const Index row_parts = std::clamp<Index>(rows / (8 * kTileRows), 1, tasks);
    const Index unit_parts = std::min(tasks / row_parts, DivideUp(columns, 4 * kPanel));
    return {{{0, rows}, {0, columns}}, row_parts, unit_parts};
  }

  // Calls turn(i, patch) for each i below `turns` in order, on patches that cover `lanes`.
  //
  // Lanes never meet, so workers that each have lanes of their own go through all the turns
  // without waiting. If there are too few for that, they share out the hidden units too, and
  // each turn is a stage.
  template <class Turn>
  void Recur(Worker& worker, Index lanes, Index turns, Turn turn) const {
    const Grid grid = ForRecurrence(worker.team_size(), lanes);
    const Index together = grid.unit_parts == 1 ? turns : 1;
    for (Index begin = 0; begin < turns; begin += together) {
      worker.ForEach(grid.size(), [&](Index task) {
        for (Index i = begin; i < begin + together; ++i) turn(i, grid[task]);
      });
    }
  }

  // Calls task(i) for each i below `count`, in a stage of about equal parts.
  template <class Task>
  static void ForEachOf(Worker& worker, Index count, Task task) {
    const Index parts = std::min(count, 4 * worker.team_size());
    worker.ForEach(parts, [&](Index part) {
      const Range own = Range{0, count}.Part(part, parts);
      for (Index i = own.begin; i < own.end; ++i) task(i);
    });
  }

  template <class Real>
  void ClearPadding(Worker& worker, Matrix<Real> values) const {
    if (!values.data || static_cast<Index>(plan_.tokens.size()) == slots()) return;
    ForEachOf(worker, slots(), [&](Index slot) {
      if (layer_.ids[slot] < 0) values[slot].Clear();
    });
  }

  // An empty sequence hands its state straight through. The others' are zeros until written.
  void PassEmptyStates(Worker& worker, States<const float> from, States<float> to) const {
    ForEachOf(worker, segments, [&](Index id) {
      const Index source = plan_.has_steps[id] ? -1 : id;
      ByHidden(to.h)[id].Copy(ByHidden(from.h)[source]);
      ByHidden(to.c)[id].Copy(ByHidden(from.c)[source]);
    });
  }

  template <class T>
  Matrix<T> ByHidden(T* array) const {
    return {array, hidden};
  }

  const Layer layer_;
  const Plan plan_;

 private:
  // The grid whose slowest task should end first.
  Grid ForRecurrence(Index workers, Index lanes) const {
    const auto cost = [&](const Grid& grid) {
      const Index rows = std::max(DivideUp(lanes, grid.row_parts), kFewestRows);
      const Index columns = DivideUp(plane / kPanel, grid.unit_parts) * kPanel * gates();
      return rows * hidden * columns + (grid.unit_parts > 1) * kWorkForStage;
    };
    Grid best{{{0, lanes}, units}, std::min(workers, lanes), 1};
    for (Index parts = 2; parts <= std::min(workers, plane / kPanel); ++parts) {
      const Grid grid{best.whole, std::min(workers / parts, lanes), parts};
      if (cost(grid) < cost(best)) best = grid;
    }
    return best;
  }
};

template <class Cell>
Cell CellOf(const Layer& layer) {
  if constexpr (Cell::kIsLstm) return {};
  else return {layer.replace ? -1.0f : 1.0f};
}

}  // namespace seqkit
