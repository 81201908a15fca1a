// Random calls of native/cache_write.
#include "problem.h"

namespace seqkit::test {

Problem Draw(Random& random) {
  const Index batch = random.Between(0, 4), heads = random.Between(1, 3);
  const Index capacity = random.Between(1, 9), width = random.Between(0, 20);
  Doubles entries(batch);
  for (double& entry : entries) entry = random.Between(0, capacity - 1);

  Problem problem;
  problem.broken = random.OneIn(4);
  if (problem.broken) random.Break(entries, capacity);
  problem.attributes = {batch, heads, capacity, width};
  problem.Add(random.Numbers(batch * heads * capacity * width), kHalf);
  problem.Add(random.Numbers(batch * heads * width), kHalf);
  problem.Add(entries, kInteger);
  problem.results = {{batch * heads * capacity * width, kHalf}};
  problem.reference = [=](const Arguments& in) {
    Doubles result = in[0];
    for (Index i = 0; i < Index(result.size()); ++i) {
      const Index row = i / width / capacity;
      if (i / width % capacity == in[2][row / heads]) result[i] = in[1][row * width + i % width];
    }
    return Arguments{result};
  };
  return problem;
}

}  // namespace seqkit::test
