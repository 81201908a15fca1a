// Runs a kernel on seeded random shapes and layouts, for sanitisers and emulators to watch.
//
// Each array has exactly its size, and starts out as NaN if the kernel should write it. A sound
// call must match the reference, and a broken one must stay in bounds. Both must give the same
// bits on any number of threads.
//
// Usage: fuzz FIRST_SEED COUNT
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "core/operation.h"
#include "problem.h"

namespace seqkit::test {
namespace {

// An array as the kernel sees it.
class Array {
 public:
  Array(const Doubles& values, Kind kind)
      : size_(kind == kFlag   ? 1
              : kind == kHalf ? 2
                              : 4),
        bytes_(values.size() * size_) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const float real = values[i];
      const std::int32_t whole = kind == kInteger || kind == kFlag ? values[i] : 0;
      const char* from = kind == kFloat || kind == kHalf
                             ? reinterpret_cast<const char*>(&real) + 4 - size_
                             : reinterpret_cast<const char*>(&whole);
      std::memcpy(&bytes_[i * size_], from, size_);
    }
  }
  explicit Array(Result blank) : Array(Doubles(blank.size, kNan), blank.kind) {}

  Doubles values() const {
    Doubles values(bytes_.size() / size_);
    for (std::size_t i = 0; i < values.size(); ++i) {
      float value = 0;
      std::memcpy(reinterpret_cast<char*>(&value) + 4 - size_, &bytes_[i * size_], size_);
      values[i] = value;
    }
    return values;
  }

  void AddTo(Arrays& arrays) { arrays.Add(bytes_.data(), bytes_.size()); }
  bool operator==(const Array& other) const { return bytes_ == other.bytes_; }

 private:
  std::size_t size_;
  std::vector<char> bytes_;
};

class Trial {
 public:
  explicit Trial(unsigned seed) : seed_(seed), random_(seed), problem_(Draw(random_)) {}

  void Check() try {
    const Results alone = Run(1), together = Run(random_.Between(2, 32));
    Expect(alone.outputs == together.outputs, "the outputs depend on the threads");
    Expect(alone.gradients == together.gradients, "the gradients depend on the threads");
    if (problem_.broken) return;
    const Arguments expected = problem_.reference(problem_.arguments);
    for (std::size_t k = 0; k < expected.size(); ++k) {
      const Doubles got = alone.outputs[k].values();
      double scale = 1;
      for (const double each : expected[k])
        scale = std::max(scale, problem_.relative * std::abs(each));
      for (std::size_t i = 0; i < got.size() && !expected[k].empty(); ++i) {
        Expect(std::abs(got[i] - expected[k][i]) < scale * problem_.tolerance,
               "an output is wrong");
      }
    }
    for (std::size_t k = 0; k < alone.gradients.size(); ++k) {
      CheckGradient(problem_.gradients[k].argument, alone.gradients[k].values());
    }
  } catch (const std::invalid_argument&) {
    Expect(problem_.broken, "a sound call is refused");
  }

 private:
  struct Results {
    std::vector<Array> outputs, gradients;
  };

  void Expect(bool holds, const char* fault) const {
    if (holds) return;
    std::fprintf(stderr, "With seed %u, %s.\n", seed_, fault);
    std::exit(1);
  }

  Results Run(int threads) const {
    std::vector<Array> in, cotangents;
    Results results;
    for (std::size_t k = 0; k < problem_.kinds.size(); ++k) {
      in.emplace_back(problem_.arguments[k], problem_.kinds[k]);
    }
    for (std::size_t k = 0; k < problem_.cotangents.size(); ++k) {
      cotangents.emplace_back(problem_.cotangents[k], problem_.results[k].kind);
    }
    for (const Result each : problem_.results) results.outputs.emplace_back(each);
    for (const Gradient each : problem_.gradients) results.gradients.emplace_back(each.result);

    Arrays passes[2];
    for (Array& each : in) each.AddTo(passes[0]), each.AddTo(passes[1]);
    for (Array& each : results.outputs) each.AddTo(passes[0]);
    for (const int k : problem_.handed_on) results.outputs[k].AddTo(passes[1]);
    for (Array& each : cotangents) each.AddTo(passes[1]);
    for (Array& each : results.gradients) each.AddTo(passes[1]);

    // Helpers are joined only after the workspaces are freed, since XLA's may be as late as that.
    std::vector<std::thread> helpers;
    const auto schedule = [&](std::function<void()> task) { helpers.emplace_back(task); };
    const Attributes attributes{problem_.attributes.data(), problem_.attributes.size()};
    for (int pass = 0; pass <= !problem_.gradients.empty(); ++pass) {
      const bool backward = pass || problem_.only_backward;
      std::vector<std::byte> workspace(operation::WorkspaceBytes(attributes, backward),
                                       std::byte{0xff});
      operation::Run(attributes, backward, passes[pass], {workspace.data(), threads, schedule});
    }
    for (std::thread& helper : helpers) helper.join();
    return results;
  }

  // Compares the slope along a random direction with a central difference of the reference.
  void CheckGradient(int k, const Doubles& gradient) {
    if (gradient.empty() || problem_.arguments[k].empty()) return;
    const Doubles direction = random_.Numbers(problem_.arguments[k].size());
    const auto loss = [&](double distance) {
      Arguments moved = problem_.arguments;
      for (std::size_t i = 0; i < direction.size(); ++i) moved[k][i] += distance * direction[i];
      const Arguments outputs = problem_.reference(moved);
      double sum = 0;
      for (std::size_t j = 0; j < outputs.size(); ++j)
        sum += Dot(problem_.cotangents[j], outputs[j]);
      return sum;
    };
    const double slope = (loss(1e-6) - loss(-1e-6)) / 2e-6;
    const double error = std::abs(Dot(gradient, direction) - slope);
    Expect(error < problem_.tolerance * (1 + std::sqrt(Dot(gradient, gradient))),
           "a gradient is wrong");
  }

  static double Dot(const Doubles& a, const Doubles& b) {
    double sum = 0;
    for (std::size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i % b.size()];
    return sum;
  }

  const unsigned seed_;
  Random random_;
  const Problem problem_;
};

}  // namespace
}  // namespace seqkit::test

int main(int count, char** arguments) {
  if (count != 3) return std::fprintf(stderr, "Usage: fuzz FIRST_SEED COUNT\n"), 2;
  const unsigned first = std::atoi(arguments[1]), trials = std::atoi(arguments[2]);
  for (unsigned seed = first; seed < first + trials; ++seed) seqkit::test::Trial(seed).Check();
  std::printf("%s: %u random calls passed.\n", arguments[0], trials);
}
