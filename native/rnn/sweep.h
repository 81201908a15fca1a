// What the forward and backward sweeps along a route share: how work is split into tasks.
#pragma once

#include "core/product.h"
#include "core/team.h"
#include "rnn/cells.h"
#include "rnn/sizes.h"

namespace seqkit {

// The synchronisation cost of an extra stage in every step, expressed in multiplications.
inline constexpr Index kWorkForStage = 1 << 15;

// A task: a range of lanes or tokens, and a range of hidden units.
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

// Views gate `gate` of a caller's array, which has `count` gates with no padding between them.
template <class T>
Matrix<T> Gate(const Shape& shape, T* array, Index gate, Index count) {
  return Matrix<T>{array, count * shape.hidden}.Columns(gate * shape.hidden, shape.hidden);
}

class Sweep : protected Sizes {
 protected:
  Sweep(const Layer& layer, const Route& route) : Sizes(layer), layer_(layer), route_(route) {}

  template <class T>
  Matrix<T> ByHidden(T* array) const {
    return {array, hidden};
  }

  // A gate of a matrix in the workspace.
  template <class T>
  Matrix<T> Plane(Matrix<T> planes, Index gate) const {
    return planes.Columns(gate * plane, hidden);
  }

  template <class T>
  Planes<T> Recorded(T* record, Index token) const {
    return {Matrix<T>{record, kRecordPlanes * hidden}[route_.first_record + token].data, hidden,
            hidden};
  }

  // Splits a matmul that has no dependency across time into a few tasks for each worker.
  static Grid Spread(const Worker& worker, Index height, Index width) {
    const Index tasks = worker.team_size() == 1 ? 1 : 4 * worker.team_size();
    const Index row_parts = std::clamp<Index>(height / (8 * kTileRows), 1, tasks);
    const Index unit_parts = std::min(tasks / row_parts, DivideUp(width, 4 * kPanel));
    return {{{0, height}, {0, width}}, row_parts, unit_parts};
  }

  // Calls run_phase(i, patch) for each i below `phases` in order, on patches that cover `lanes`.
  //
  // Lanes are independent, so workers that each have their own lanes run all the phases without
  // waiting. If there are too few lanes for that, workers also split the hidden units, and each
  // phase is then a stage.
  template <class RunPhase>
  void Recur(Worker& worker, Index lanes, Index phases, RunPhase run_phase) const {
    const Grid grid = ForRecurrence(worker.team_size(), lanes);
    const Index together = grid.unit_parts == 1 ? phases : 1;
    for (Index begin = 0; begin < phases; begin += together) {
      worker.ForEach(grid.size(), [&](Index task) {
        const Patch patch = grid[task];
        for (Index i = begin; i < begin + together; ++i) run_phase(i, patch);
      });
    }
  }

  const Layer& layer_;
  const Route& route_;

 private:
  // Returns the grid whose slowest task is estimated to finish first.
  Grid ForRecurrence(Index workers, Index lanes) const {
    const auto cost = [&](const Grid& grid) {
      const Index height = std::max(DivideUp(lanes, grid.row_parts), kFewestRows);
      const Index width = DivideUp(plane / kPanel, grid.unit_parts) * kPanel * gates();
      return height * hidden * width + (grid.unit_parts > 1) * kWorkForStage;
    };
    Grid best{{{0, lanes}, units}, std::min(workers, lanes), 1};
    for (Index parts = 2; parts <= std::min(workers, plane / kPanel); ++parts) {
      const Grid grid{best.whole, std::min(workers / parts, lanes), parts};
      if (cost(grid) < cost(best)) best = grid;
    }
    return best;
  }
};

}  // namespace seqkit
