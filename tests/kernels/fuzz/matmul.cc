// Random calls of native/matmul.
#include "problem.h"

namespace seqkit::test {

Problem Draw(Random& random) {
  const Index rows = random.Between(0, random.OneIn(2) ? 4 : 40);
  const Index inputs = random.Between(1, random.OneIn(3) ? 1200 : 40);
  const Index outputs = random.Between(0, !random.OneIn(3) ? 70 : inputs > 40 ? 700 : 6000);
  const bool half = random.OneIn(2), transposed = random.OneIn(2);

  Problem problem;
  problem.attributes = {rows, inputs, outputs, half, transposed, random.Cores()};
  problem.Add(random.Numbers(rows * inputs));
  problem.Add(random.Numbers(inputs * outputs, 1 / std::sqrt(inputs)), half ? kHalf : kFloat);
  problem.results = {{rows * outputs}};
  problem.reference = [=](const Arguments& in) {
    Doubles y(rows * outputs);
    for (Index i = 0; i < rows * outputs; ++i) {
      const Index r = i / outputs, c = i % outputs;
      for (Index k = 0; k < inputs; ++k) {
        y[i] += in[0][r * inputs + k] * in[1][transposed ? c * inputs + k : k * outputs + c];
      }
    }
    return Arguments{y};
  };
  return problem;
}

}  // namespace seqkit::test
