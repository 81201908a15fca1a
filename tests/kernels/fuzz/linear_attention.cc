// Random calls of native/linear_attention.
#include "problem.h"

namespace seqkit::test {
namespace {

enum { kIds, kCut, kQueries, kKeys, kValues, kLogDecay, kBeta, kInitial, kResetTo };

struct Sizes {
  Index rows, time, segments, heads, key_heads, keys, values, decays, delta, reverse, cores;
};

Arguments Reference(const Sizes& n, const Arguments& in) {
  Doubles y(in[kValues].size()), final(n.segments * n.heads * n.keys * n.values);
  for (Index i = 0; i < n.segments * n.heads; ++i) {
    std::vector<Index> slots = SlotsOf(in[kIds], i / n.heads);
    if (n.reverse) std::reverse(slots.begin(), slots.end());
    for (Index v = 0; v < n.values; ++v) {
      const auto at = [&](Index k) { return (i * n.keys + k) * n.values + v; };
      for (Index k = 0; k < n.keys; ++k) final[at(k)] = At(in[kInitial], at(k));
      for (const Index slot : slots) {
        const Index head = slot * n.heads + i % n.heads;
        const Index first = head / (n.heads / n.key_heads) * n.keys;
        double u = in[kValues][head * n.values + v];
        for (Index k = 0; k < n.keys; ++k) {
          if (At(in[kCut], slot)) final[at(k)] = At(in[kResetTo], at(k));
          if (n.decays) final[at(k)] *= std::exp(in[kLogDecay][head * n.decays + k % n.decays]);
          if (n.delta) u -= final[at(k)] * in[kKeys][first + k];
        }
        for (Index k = 0; k < n.keys; ++k) {
          final[at(k)] += in[kKeys][first + k] * (n.delta ? in[kBeta][head] * u : u);
          y[head * n.values + v] += final[at(k)] * in[kQueries][first + k];
        }
      }
    }
  }
  return {y, final};
}

}  // namespace

Problem Draw(Random& random) {
  Sizes n{};
  n.rows = random.Between(0, 3), n.time = random.Between(0, random.OneIn(2) ? 12 : 130);
  n.key_heads = random.Between(1, 2), n.heads = n.key_heads * random.Between(1, 3);
  n.keys = random.Between(1, random.OneIn(4) ? 70 : 20);
  n.values = random.Between(1, random.OneIn(3) ? 70 : 10);
  n.decays = random.OneIn(3) ? n.keys : !random.OneIn(3);
  n.delta = random.OneIn(2), n.reverse = random.OneIn(2), n.cores = random.Cores();
  Doubles ids = random.Ids(n.rows, n.time, n.segments);
  const Index slots = ids.size(), state = n.heads * n.keys * n.values, states = n.segments * state;
  const double unit = 1 / std::sqrt(n.keys);

  Problem problem;
  if ((problem.broken = random.OneIn(4))) random.Break(ids, n.segments);
  problem.attributes = {n.rows,   n.time,   n.segments, n.heads,   n.key_heads, n.keys,
                        n.values, n.decays, n.delta,    n.reverse, n.cores};
  problem.Add(ids, kInteger);
  problem.Add(random.Flags(random.OneIn(2) * slots, 20), kFlag);
  for (int k = 0; k < 2; ++k) problem.Add(random.Steps(ids, n.key_heads * n.keys, unit));
  problem.Add(random.Steps(ids, n.heads * n.values));
  problem.Add(random.Steps(ids, n.heads * n.decays, random.OneIn(4) ? 128 : 0.25, 0));
  for (double& each : problem.arguments.back()) each = -each;
  problem.Add(random.Steps(ids, n.heads * n.delta, 1, 0));
  problem.Add(random.Numbers(random.OneIn(2) * states));
  problem.Add(random.Numbers(random.OneIn(2) * states));

  const Index outputs = slots * n.heads * n.values;
  problem.results = {{outputs}, {states}, {n.delta * outputs}, {DivideUp(slots, 32) * state}};
  problem.reference = [n](const Arguments& in) { return Reference(n, in); };
  problem.handed_on = {2, 3};
  problem.cotangents = {random.Numbers(!random.OneIn(4) * outputs),
                        random.Numbers(random.OneIn(2) * states)};
  for (int k = kQueries; k <= kResetTo; ++k) problem.Differentiate(k, !random.OneIn(4));
  return problem;
}

}  // namespace seqkit::test
