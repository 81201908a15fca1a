// Random calls of native/rnn.
#include "problem.h"

namespace seqkit::test {
namespace {

enum { kIds, kReset, kDone, kX, kInputKernel, kRecurrentKernel, kBias, kRecurrentBias, kH, kC };
enum { kLstm, kGru, kGruResetFirst };

struct Sizes {
  Index cell, half, rows, time, segments, inputs, hidden, cores, reverse, replace;

  Index width() const { return (cell == kLstm ? 4 : 3) * hidden; }
};

void Step(const Sizes& sizes, const Arguments& in, Index slot, Doubles& h, Doubles& c) {
  const Index n = sizes.hidden, width = sizes.width();
  const auto times = [&](const double* row, Index depth, const Doubles& kernel) {
    Doubles out(width);
    for (Index k = 0; k < depth; ++k) {
      for (Index j = 0; j < width; ++j) out[j] += row[k] * kernel[k * width + j];
    }
    return out;
  };
  Doubles x = times(&in[kX][slot * sizes.inputs], sizes.inputs, in[kInputKernel]);
  for (Index j = 0; j < width; ++j) x[j] += in[kBias][j];
  const Doubles product = times(h.data(), n, in[kRecurrentKernel]);
  const auto gate = [&](Index g, Index u) { return x[g * n + u] + product[g * n + u]; };

  if (sizes.cell == kLstm) {
    for (Index u = 0; u < n; ++u) {
      c[u] = Logistic(gate(1, u)) * c[u] + Logistic(gate(0, u)) * std::tanh(gate(2, u));
      h[u] = Logistic(gate(3, u)) * std::tanh(c[u]);
    }
    return;
  }
  Doubles reset(n);
  for (Index u = 0; u < n; ++u) reset[u] = Logistic(gate(0, u)) * h[u];
  const Doubles second = times(reset.data(), n, in[kRecurrentKernel]);
  for (Index u = 0; u < n; ++u) {
    const double after = Logistic(gate(0, u)) * (product[2 * n + u] + At(in[kRecurrentBias], u));
    const double share = sizes.cell == kGru ? after : second[2 * n + u];
    const double keep = sizes.replace ? 1 - Logistic(gate(1, u)) : Logistic(gate(1, u));
    h[u] = keep * h[u] + (1 - keep) * std::tanh(x[2 * n + u] + share);
  }
}

Arguments Reference(const Sizes& sizes, const Arguments& in) {
  const Index n = sizes.hidden;
  Doubles y(in[kIds].size() * n), final_h, final_c;
  for (Index id = 0; id < sizes.segments; ++id) {
    Doubles h(n), c(n);
    for (Index u = 0; u < n; ++u) h[u] = At(in[kH], id * n + u), c[u] = At(in[kC], id * n + u);
    std::vector<Index> slots = SlotsOf(in[kIds], id);
    if (sizes.reverse) std::reverse(slots.begin(), slots.end());
    for (const Index slot : slots) {
      if (At(in[kReset], slot)) h = c = Doubles(n);
      Step(sizes, in, slot, h, c);
      std::copy(h.begin(), h.end(), &y[slot * n]);
      if (At(in[kDone], slot)) h = c = Doubles(n);
    }
    final_h.insert(final_h.end(), h.begin(), h.end());
    final_c.insert(final_c.end(), c.begin(), c.end());
  }
  return {y, final_h, final_c};
}

// Most are small. Some have many lanes, many blocks, or products that are cut along their depth.
Sizes DrawSizes(Random& random) {
  Sizes n{};
  n.cell = random.Between(0, 2), n.half = random.OneIn(3), n.replace = random.OneIn(2);
  n.cores = random.Cores(), n.reverse = random.OneIn(4);
  n.rows = random.Between(0, 6), n.time = random.Between(0, 20), n.inputs = random.Between(1, 40);
  n.hidden = random.OneIn(4) ? 16 * random.Between(1, 4) : random.Between(1, 70);
  if (random.OneIn(8)) {
    n.rows = random.Between(1, 3), n.time = random.Between(1, 3);
  } else if (random.OneIn(8)) {
    n.rows = random.Between(100, 200), n.time = random.Between(1, 8);
  } else if (random.OneIn(8)) {
    n.rows = random.Between(1, 16), n.time = 1500 / n.rows;
  } else if (random.OneIn(8)) {
    n.inputs = random.Between(200, 600), n.hidden = random.Between(100, 300);
  }
  return n;
}

}  // namespace

Problem Draw(Random& random) {
  Sizes n = DrawSizes(random);
  Doubles ids = random.Ids(n.rows, n.time, n.segments);
  const Index slots = ids.size(), states = n.segments * n.hidden, values = slots * n.hidden;
  const Index flagged = n.reverse ? 0 : random.Between(kIds, kDone);
  const bool lstm = n.cell == kLstm, starts = random.OneIn(2), wants_weights = !random.OneIn(4);
  const Kind real = n.half ? kHalf : kFloat;

  Problem problem;
  if ((problem.broken = random.OneIn(4))) random.Break(ids, n.segments);
  problem.attributes = {n.cell,   n.half,   n.rows,  n.time,    n.segments,
                        n.inputs, n.hidden, n.cores, n.reverse, n.replace};
  problem.Add(ids, kInteger);
  for (const int k : {kReset, kDone}) problem.Add(random.Flags((flagged == k) * slots, 6), kFlag);
  problem.Add(random.Steps(ids, n.inputs), real);
  for (const Index depth : {n.inputs, n.hidden}) {
    problem.Add(random.Numbers(depth * n.width(), 1 / std::sqrt(depth)));
  }
  problem.Add(random.Numbers(n.width()));
  problem.Add(random.Numbers((n.cell == kGru && random.OneIn(2)) * n.hidden));
  problem.Add(random.Numbers(starts * states)), problem.Add(random.Numbers(starts * lstm * states));

  problem.results = {{values, real}, {states}, {lstm * states}, {5 * values}};
  problem.reference = [n](const Arguments& in) { return Reference(n, in); };
  problem.tolerance = n.half ? 3e-2 : 1e-5;
  problem.handed_on = {0, 3};
  problem.cotangents = {random.Numbers(!random.OneIn(4) * values),
                        random.Numbers(random.OneIn(2) * states),
                        random.Numbers(random.OneIn(2) * lstm * states)};
  problem.Differentiate(kX, !random.OneIn(4), real);
  for (int k = kInputKernel; k <= kC; ++k) problem.Differentiate(k, k >= kH || wants_weights);
  return problem;
}

}  // namespace seqkit::test
