// Random calls of native/matmul.
#include "problem.h"

namespace seqkit::test {
namespace {

constexpr Kind kByte = kFlag;

// Rounds to bfloat16's 8 significant bits, ties to even.
double Rounded(double value) {
  int exponent;
  const double fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(fraction * 256), exponent - 8);
}

// Adds a stored matrix to the arguments, and returns the numbers that it stands for.
Doubles AddMatrix(Problem& problem, Random& random, Index bits, Index height, Index width,
                  double scale) {
  Doubles matrix = random.Numbers(height * width, scale);
  if (bits >= 16) {
    for (double& each : matrix) each *= bits == 32 ? 1 + random.Between(0, 63) / 1024.0 : 1;
    problem.Add(matrix, bits == 16 ? kHalf : kFloat);
    return matrix;
  }
  const Index groups = DivideUp(width, 32), bytes = 4 * bits;
  const Doubles scales = random.Numbers(height * groups, scale / (1 << (bits - 1)));
  Doubles values(height * groups * bytes);
  for (double& each : values) each = bits == 8 ? random.Between(-128, 127) : random.Between(0, 255);
  for (Index i = 0; i < height * width; ++i) {
    const Index group = i / width * groups + i % width / 32, within = i % width % 32;
    const int byte = values[group * bytes + within % bytes];
    matrix[i] = scales[group] * (bits == 8 ? byte : (within < 16 ? byte % 16 : byte / 16) - 8);
  }
  problem.Add(values, kByte), problem.Add(scales, kHalf);
  return matrix;
}

}  // namespace

Problem Draw(Random& random) {
  const bool blocked = random.OneIn(2), half = blocked && random.OneIn(2);
  const bool tall = blocked && random.OneIn(3), deep = random.OneIn(3);
  const Index rows = random.Between(0, tall ? (deep ? 220 : 900) : random.OneIn(2) ? 4 : 40);
  const Index inputs = random.Between(1, deep ? 1700 : 70);
  const Index widest = !random.OneIn(3) ? 70 : deep || tall ? (deep && tall ? 70 : 450) : 4000;
  const Index matrices = blocked ? 1 : random.Between(1, 3), bits = 4 << random.Between(0, 3);
  const Index x_bits = blocked && random.OneIn(2) ? 16 : 32;
  const bool x_transposed = blocked && random.OneIn(2);
  const bool transposed = random.OneIn(2) || (!blocked && bits <= 8);

  Problem problem;
  const Doubles x = random.Numbers(rows * inputs);
  problem.Add(x, x_bits == 16 ? kHalf : kFloat);
  Index outputs[3] = {};
  Arguments expected;
  for (Index m = 0; m < matrices; ++m) {
    const Index width = outputs[m] = random.Between(0, widest / matrices);
    Doubles weights = AddMatrix(problem, random, bits, transposed ? width : inputs,
                                transposed ? inputs : width, 1 / std::sqrt(inputs));
    for (double& each : weights) each = half ? Rounded(each) : each;
    Doubles& y = expected.emplace_back(rows * width);
    for (Index i = 0; i < rows * width; ++i) {
      const Index r = i / width, c = i % width;
      for (Index k = 0; k < inputs; ++k) {
        y[i] += x[x_transposed ? k * rows + r : r * inputs + k] *
                weights[transposed ? c * inputs + k : k * width + c];
      }
    }
    problem.results.push_back({rows * width});
  }
  problem.attributes = {rows,       inputs, matrices,      outputs[0],   outputs[1],
                        outputs[2], x_bits, bits,          x_transposed, transposed,
                        blocked,    half,   random.Cores()};
  problem.reference = [=](const Arguments&) { return expected; };
  return problem;
}

}  // namespace seqkit::test
