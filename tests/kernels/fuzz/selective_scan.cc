// Random calls of native/selective_scan.
#include "problem.h"

namespace seqkit::test {

enum { kIds, kReset, kDone, kQueries, kKeys, kValues, kSteps, kRates, kInitial };

Problem Draw(Random& random) {
  const Index rows = random.Between(0, 4), time = random.Between(0, random.OneIn(2) ? 8 : 100);
  const Index channels = random.Between(1, random.OneIn(3) ? 150 : 20), size = random.Between(1, 9);
  Index segments = 0;
  Doubles ids = random.Ids(rows, time, segments);
  const Index slots = ids.size(), states = segments * size * channels;
  const Index flagged = random.Between(kIds, kDone);

  Problem problem;
  if ((problem.broken = random.OneIn(4))) random.Break(ids, segments);
  problem.attributes = {rows, time, segments, channels, size, random.Cores()};
  problem.Add(ids, kInteger);
  for (const int k : {kReset, kDone}) problem.Add(random.Flags((flagged == k) * slots, 20), kFlag);
  for (const Index width : {size, size, channels}) problem.Add(random.Steps(ids, width, 0.5));
  problem.Add(random.Steps(ids, channels, 0.5, 0));
  problem.Add(random.Numbers(size * channels, 1, 0));
  problem.Add(random.Numbers(random.OneIn(2) * states));

  problem.results = {{slots * channels}, {states}, {DivideUp(slots, 32) * size * channels}};
  problem.reference = [=](const Arguments& in) {
    Doubles y(slots * channels), finals(states);
    for (Index id = 0; id < segments; ++id) {
      const std::vector<Index> own = SlotsOf(in[kIds], id);
      for (Index i = 0; i < size * channels; ++i) {
        const Index n = i / channels, c = i % channels;
        double state = At(in[kInitial], id * size * channels + i);
        for (const Index slot : own) {
          if (At(in[kReset], slot)) state = 0;
          state *= std::exp(-in[kRates][i] * in[kSteps][slot * channels + c]);
          state += in[kKeys][slot * size + n] * in[kValues][slot * channels + c];
          y[slot * channels + c] += in[kQueries][slot * size + n] * state;
          if (At(in[kDone], slot)) state = 0;
        }
        finals[id * size * channels + i] = state;
      }
    }
    return Arguments{y, finals};
  };
  problem.handed_on = {2};
  problem.cotangents = {random.Numbers(!random.OneIn(4) * slots * channels),
                        random.Numbers(random.OneIn(2) * states)};
  for (int k = kQueries; k < kInitial; ++k) problem.Differentiate(k, true);
  problem.gradients.push_back({kInitial, {states}});
  return problem;
}

}  // namespace seqkit::test
