// Runs the kernel on seeded random shapes and layouts, for sanitisers and emulators to watch.
//
// Each array has exactly its size, and starts out as NaN if the kernel should write it. A sound
// layout must match the reference, and a broken one must stay in bounds. Both must give the same
// bits on any number of threads.
//
// Usage: fuzz FIRST_SEED COUNT
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>
#include <thread>

#include "reference.h"

namespace seqkit::test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// An array as the kernel sees it, in float32 or in bfloat16.
class Array {
 public:
  Array(const Doubles& values, bool half) : size_(half ? 2 : 4), bytes_(values.size() * size_) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const float value = values[i];
      std::memcpy(&bytes_[i * size_], reinterpret_cast<const char*>(&value) + 4 - size_, size_);
    }
  }

  Doubles values() const {
    Doubles values(bytes_.size() / size_);
    for (std::size_t i = 0; i < values.size(); ++i) {
      float value = 0;
      std::memcpy(reinterpret_cast<char*>(&value) + 4 - size_, &bytes_[i * size_], size_);
      values[i] = value;
    }
    return values;
  }

  float* data() { return bytes_.empty() ? nullptr : reinterpret_cast<float*>(bytes_.data()); }
  bool operator==(const Array& other) const { return bytes_ == other.bytes_; }

 private:
  std::size_t size_;
  std::vector<char> bytes_;
};

class Trial {
 public:
  explicit Trial(unsigned seed) : seed_(seed), random_(seed) {
    DrawShape();
    DrawLayout();
    DrawArrays();
  }

  void Check() {
    const Results alone = Run(1);
    const Results together = Run(Between(2, 32));
    Expect(alone.outputs == together.outputs, "the outputs depend on the threads");
    Expect(alone.gradients == together.gradients, "the gradients depend on the threads");
    if (broken_) return;
    const std::vector<Doubles> expected = Reference(layer_, inputs_);
    for (int k = 0; k < kOutputs; ++k) {
      const Doubles got = alone.outputs[k].values();
      for (std::size_t i = 0; i < got.size(); ++i) {
        Expect(std::abs(got[i] - expected[k][i]) < tolerance(), "an output is wrong");
      }
    }
    for (int k = 0; k < kInputs; ++k) CheckGradient(k, alone.gradients[k].values());
  }

 private:
  struct Results {
    std::vector<Array> outputs, gradients;
  };

  Index Between(Index low, Index high) { return low + random_() % (high - low + 1); }
  bool OneIn(Index n) { return random_() % n == 0; }
  double tolerance() const { return layer_.half ? 3e-2 : 1e-5; }

  void Expect(bool holds, const char* problem) const {
    if (holds) return;
    std::fprintf(stderr, "With seed %u, %s.\n", seed_, problem);
    std::exit(1);
  }

  // Numbers that bfloat16 holds exactly, so that both dtypes are given the same problem.
  Doubles Draw(Index size, double scale) {
    Doubles values(size);
    for (double& value : values) value = scale * Between(-1000, 1000) / 1000;
    return Array(values, true).values();
  }

  // Most are small. Some have many lanes, many blocks, or products that are cut along their depth.
  void DrawShape() {
    layer_.cell = static_cast<CellKind>(Between(0, 2));
    layer_.half = OneIn(3), layer_.replace = OneIn(2);
    layer_.cores = OneIn(4) ? Between(1, 32) : Between(2, 4);
    layer_.rows = Between(0, 6), layer_.time = Between(0, 20);
    layer_.inputs = Between(1, 40), layer_.hidden = OneIn(4) ? 16 * Between(1, 4) : Between(1, 70);
    if (OneIn(8)) {
      layer_.rows = Between(1, 3), layer_.time = Between(1, 3);
    } else if (OneIn(8)) {
      layer_.rows = Between(100, 200), layer_.time = Between(1, 8);
    } else if (OneIn(8)) {
      layer_.rows = Between(1, 16), layer_.time = 1500 / layer_.rows;
    } else if (OneIn(8)) {
      layer_.inputs = Between(200, 600), layer_.hidden = Between(100, 300);
    }
  }

  void DrawLayout() {
    const Index longest = OneIn(2) ? layer_.time : Between(1, 10);
    Index used = 0;
    for (Index row = 0; row < layer_.rows; ++row) {
      for (Index left = layer_.time, length; left > 0; left -= length) {
        length = std::min(left, Between(1, longest));
        ids_.insert(ids_.end(), length, OneIn(4) ? -1 : used++);
      }
    }
    layer_.segments = used + Between(0, 2);
    std::vector<std::int32_t> names(layer_.segments);
    std::iota(names.begin(), names.end(), 0);
    std::shuffle(names.begin(), names.end(), random_);
    broken_ = OneIn(4);
    for (std::int32_t& id : ids_) {
      if (id >= 0) id = names[id];
      if (broken_ && OneIn(5)) id = OneIn(2) ? random_() : Between(-3, layer_.segments + 3);
      flags_.push_back(OneIn(6));
    }
    layer_.ids = ids_.data();
    const Index mode = Between(0, 3);
    layer_.reverse = mode == 1;
    layer_.reset = mode == 2 ? flags_.data() : nullptr;
    layer_.done = mode == 3 ? flags_.data() : nullptr;
  }

  void DrawArrays() {
    const Index n = layer_.hidden, width = layer_.gates() * n, states = layer_.segments * n;
    const bool lstm = layer_.cell == CellKind::kLstm, starts = OneIn(2);
    inputs_ = {Draw(layer_.slots() * layer_.inputs, 1),
               Draw(layer_.inputs * width, 1 / std::sqrt(layer_.inputs)),
               Draw(n * width, 1 / std::sqrt(n)),
               Draw(width, 1),
               Draw(layer_.cell == CellKind::kGru && OneIn(2) ? n : 0, 1),
               Draw(starts * states, 1),
               Draw(starts * lstm * states, 1)};
    cotangents_ = {Draw(!OneIn(4) * layer_.slots() * n, 1), Draw(OneIn(2) * states, 1),
                   Draw(OneIn(2) * lstm * states, 1)};
    for (Index slot = 0; slot < layer_.slots(); ++slot) {
      if (ids_[slot] < 0) std::fill_n(&inputs_[kX][slot * layer_.inputs], layer_.inputs, kNan);
    }
    wants_x_ = !OneIn(4), wants_weights_ = !OneIn(4);
  }

  Results Run(int threads) const {
    const auto blank = [](Index size, bool half = false) {
      return Array(Doubles(size, kNan), half);
    };
    const Index states = layer_.segments * layer_.hidden, values = layer_.slots() * layer_.hidden;
    std::vector<Array> in, d_out, d_in;
    std::vector<Array> out{blank(values, layer_.half), blank(states),
                           blank(layer_.cell == CellKind::kLstm ? states : 0)};
    for (int k = 0; k < kInputs; ++k) {
      const bool wanted = k == kX ? wants_x_ : k >= kH || wants_weights_;
      in.emplace_back(inputs_[k], k == kX && layer_.half);
      d_in.push_back(blank(wanted * inputs_[k].size(), k == kX && layer_.half));
    }
    for (int k = 0; k < kOutputs; ++k) d_out.emplace_back(cotangents_[k], k == kY && layer_.half);
    Array record = blank(kRecordPlanes * values);

    Layer layer = layer_;
    layer.x = in[kX].data();
    layer.weights = {in[kInputKernel].data(), in[kRecurrentKernel].data(), in[kBias].data(),
                     in[kRecurrentBias].data()};
    layer.initial = {in[kH].data(), in[kC].data()};
    const Outputs outputs{
        out[kY].data(), {out[kFinalH].data(), out[kFinalC].data()}, record.data()};
    const Gradients gradients{outputs.y,
                              outputs.record,
                              d_out[kY].data(),
                              {d_out[kFinalH].data(), d_out[kFinalC].data()},
                              d_in[kX].data(),
                              {d_in[kInputKernel].data(), d_in[kRecurrentKernel].data(),
                               d_in[kBias].data(), d_in[kRecurrentBias].data()},
                              {d_in[kH].data(), d_in[kC].data()}};

    // Helpers are joined only after the workspaces are freed, since XLA's may be as late as that.
    std::vector<std::thread> helpers;
    const auto schedule = [&](std::function<void()> task) { helpers.emplace_back(task); };
    for (const bool backward : {false, true}) {
      std::vector<std::byte> workspace(WorkspaceBytes(layer, backward), std::byte{0xff});
      const Resources resources{workspace.data(), threads, schedule};
      backward ? Backward(layer, gradients, resources) : Forward(layer, outputs, resources);
    }
    for (std::thread& helper : helpers) helper.join();
    return {out, d_in};
  }

  // Compares the slope along a random direction with a central difference of the reference.
  void CheckGradient(int k, const Doubles& gradient) {
    if (gradient.empty()) return;
    const Doubles direction = Draw(gradient.size(), 1);
    const auto loss = [&](double distance) {
      std::vector<Doubles> moved = inputs_;
      for (std::size_t i = 0; i < gradient.size(); ++i) moved[k][i] += distance * direction[i];
      const std::vector<Doubles> outputs = Reference(layer_, moved);
      double sum = 0;
      for (int j = 0; j < kOutputs; ++j) sum += Dot(cotangents_[j], outputs[j]);
      return sum;
    };
    const double slope = (loss(1e-6) - loss(-1e-6)) / 2e-6;
    const double error = std::abs(Dot(gradient, direction) - slope);
    Expect(error < tolerance() * (1 + std::sqrt(Dot(gradient, gradient))), "a gradient is wrong");
  }

  static double Dot(const Doubles& a, const Doubles& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }

  const unsigned seed_;
  std::mt19937 random_;
  Layer layer_{};
  std::vector<std::int32_t> ids_;
  std::vector<std::uint8_t> flags_;
  std::vector<Doubles> inputs_, cotangents_;
  bool broken_, wants_x_, wants_weights_;
};

}  // namespace
}  // namespace seqkit::test

int main(int count, char** arguments) {
  if (count != 3) return std::fprintf(stderr, "Usage: fuzz FIRST_SEED COUNT\n"), 2;
  const unsigned first = std::atoi(arguments[1]), trials = std::atoi(arguments[2]);
  for (unsigned seed = first; seed < first + trials; ++seed) seqkit::test::Trial(seed).Check();
  std::printf("%u random layers passed.\n", trials);
}
