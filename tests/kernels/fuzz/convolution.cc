// Random calls of native/convolution.
#include "problem.h"

namespace seqkit::test {

enum { kIds, kReach, kX, kKernel, kBias, kInitial };

Problem Draw(Random& random) {
  const Index rows = random.Between(0, 5), time = random.Between(0, random.OneIn(2) ? 8 : 200);
  const Index channels = random.Between(1, random.OneIn(3) ? 300 : 20),
              window = random.Between(1, 6);
  Index segments = 0;
  Doubles ids = random.Ids(rows, time, segments), reach(ids.size());
  for (double& each : reach) each = random.OneIn(4) ? random.Between(0, window) : window;

  Problem problem;
  if ((problem.broken = random.OneIn(4))) random.Break(ids, segments), random.Break(reach, window);
  problem.attributes = {rows, time, segments, channels, window, random.Cores()};
  problem.Add(ids, kInteger), problem.Add(reach, kInteger);
  problem.Add(random.Steps(ids, channels));
  problem.Add(random.Numbers(window * channels));
  problem.Add(random.Numbers(random.OneIn(2) * channels));
  problem.Add(random.Numbers(random.OneIn(2) * segments * (window - 1) * channels));

  problem.results = {{rows * time * channels}};
  problem.reference = [=](const Arguments& in) {
    Doubles y(in[kX].size());
    for (Index id = 0; id < segments; ++id) {
      const std::vector<Index> slots = SlotsOf(in[kIds], id);
      for (Index c = 0; c < channels; ++c) {
        Doubles past;
        for (Index t = 0; t < window - 1; ++t) {
          past.push_back(At(in[kInitial], (id * (window - 1) + t) * channels + c));
        }
        for (const Index slot : slots) {
          past.push_back(in[kX][slot * channels + c]);
          double sum = At(in[kBias], c);
          for (Index d = 0; d < window && d <= in[kReach][slot]; ++d) {
            sum += past.rbegin()[d] * in[kKernel][(window - 1 - d) * channels + c];
          }
          y[slot * channels + c] = in[kBias].empty() ? sum : sum * Logistic(sum);
        }
      }
    }
    return Arguments{y};
  };
  problem.cotangents = {random.Numbers(rows * time * channels)};
  for (int k = kX; k <= kInitial; ++k) problem.Differentiate(k, !random.OneIn(4));
  return problem;
}

}  // namespace seqkit::test
