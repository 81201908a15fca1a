// What the fuzzer needs of an operation: a random call, and its results by a plain loop.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "core/range.h"

namespace seqkit::test {

using Doubles = std::vector<double>;
using Arguments = std::vector<Doubles>;
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

enum Kind { kFloat, kHalf, kInteger, kFlag };

// An array that the kernel writes. A size of 0 leaves it out.
struct Result {
  Index size;
  Kind kind = kFloat;
};

struct Gradient {
  int argument;
  Result result;  // If it is longer than the argument, its entries are to be summed.
};

struct Problem {
  std::vector<Index> attributes;
  Arguments arguments;
  std::vector<Kind> kinds;
  std::vector<Result> results;  // The outputs, and then what is recorded for the backward pass.
  std::function<Arguments(const Arguments&)> reference;  // Makes those to be checked.

  // The backward pass takes the arguments, these of the results, and a cotangent for each output.
  std::vector<int> handed_on;
  Arguments cotangents;
  std::vector<Gradient> gradients;

  bool only_backward = false;  // Whether the arguments and the results are that pass's.
  bool broken = false;         // Whether no result is the right one. It may then be refused.
  double tolerance = 1e-5;
  bool relative = false;  // Whether that grows with an output's largest entry.

  void Add(const Doubles& values, Kind kind = kFloat) {
    arguments.push_back(values), kinds.push_back(kind);
  }
  void Differentiate(int argument, bool wanted, Kind kind = kFloat) {
    gradients.push_back({argument, {wanted * Index(arguments[argument].size()), kind}});
  }
};

// An empty array stands for zeros.
inline double At(const Doubles& array, Index i) { return array.empty() ? 0 : array[i]; }
inline double Logistic(double x) { return 1 / (1 + std::exp(-x)); }

// The slots of one sequence.
inline std::vector<Index> SlotsOf(const Doubles& ids, Index id) {
  std::vector<Index> slots;
  for (std::size_t slot = 0; slot < ids.size(); ++slot) {
    if (ids[slot] == id) slots.push_back(slot);
  }
  return slots;
}

class Random {
 public:
  explicit Random(unsigned seed) : engine_(seed) {}

  Index Between(Index low, Index high) { return low + engine_() % (high - low + 1); }
  bool OneIn(Index n) { return engine_() % n == 0; }
  Index Cores() { return OneIn(4) ? Between(1, 32) : Between(2, 4); }

  // Numbers that bfloat16 holds exactly, so that both dtypes are given the same problem.
  Doubles Numbers(Index size, double scale = 1, Index lowest = -128) {
    Doubles values(size);
    for (double& value : values) value = std::ldexp(Between(lowest, 128), std::ilogb(scale) - 7);
    return values;
  }

  // The same for each slot, with NaN at padding.
  Doubles Steps(const Doubles& ids, Index width, double scale = 1, Index lowest = -128) {
    Doubles values = Numbers(ids.size() * width, scale, lowest);
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (ids[i / width] < 0) values[i] = kNan;
    }
    return values;
  }

  Doubles Flags(Index size, Index one_in) {
    Doubles flags(size);
    for (double& flag : flags) flag = OneIn(one_in);
    return flags;
  }

  // Sequences and padding in any order. It raises `segments` to as many as they need, or more.
  Doubles Ids(Index rows, Index time, Index& segments) {
    const Index longest = OneIn(2) ? time : Between(1, 10);
    Doubles ids;
    Index used = 0;
    for (Index row = 0; row < rows; ++row) {
      for (Index left = time, length; left > 0; left -= length) {
        length = std::min(left, Between(1, longest));
        ids.insert(ids.end(), length, OneIn(4) ? -1 : used++);
      }
    }
    segments = std::max(segments, used + Between(0, 2));
    std::vector<Index> names(segments);
    std::iota(names.begin(), names.end(), 0);
    std::shuffle(names.begin(), names.end(), engine_);
    for (double& id : ids) id = id < 0 ? id : names[id];
    return ids;
  }

  // Puts any integer at all in some places.
  void Break(Doubles& integers, Index usual) {
    for (double& each : integers) {
      if (OneIn(5)) each = OneIn(2) ? std::int32_t(engine_()) : Between(-3, usual + 3);
    }
  }

 private:
  std::mt19937 engine_;
};

Problem Draw(Random& random);

}  // namespace seqkit::test
