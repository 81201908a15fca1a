// What Python and XLA call. Arrays arrive in the order of backends/native/passes.py.
#include "xla/ffi/api/ffi.h"

#include <limits>
#include <stdexcept>
#include <string_view>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "layer.h"

#define SEQKIT_EXPORT extern "C" __attribute__((visibility("default")))

namespace seqkit {
namespace {

namespace ffi = xla::ffi;

// It changes whenever a build from older sources would misread its arguments.
constexpr int kInterface = 1;

// XLA's large buffers are most often new to the process, and taking them a small page at a time
// would cost a quarter of a pass. This is only advice, which NumPy gives for its arrays too.
void PreferHugePages([[maybe_unused]] ffi::AnyBuffer array) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kHugePage = 1 << 21;
  const auto begin = reinterpret_cast<std::uintptr_t>(array.untyped_data());
  const auto first = (begin + kHugePage - 1) & -kHugePage,
             end = (begin + array.size_bytes()) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

enum Need { kRequired, kOptional };

// A call's arguments and then its results, taken in order. Each must have exactly the size that
// the pass will assume, unless it is optional and empty.
class Arrays {
 public:
  Arrays(ffi::RemainingArgs arguments, ffi::RemainingRets results)
      : arguments_(arguments), results_(results) {}

  ffi::AnyBuffer operator[](std::size_t i) const {
    Require(i < arguments_.size() + results_.size());
    if (i < arguments_.size()) return arguments_.get<ffi::AnyBuffer>(i).value();
    return *results_.get<ffi::AnyBuffer>(i - arguments_.size()).value();
  }

  Index Size(std::size_t i, std::size_t axis) const {
    Require(axis < (*this)[i].dimensions().size());
    return (*this)[i].dimensions()[axis];
  }

  template <class T>
  T* Next(Index count, Need need) {
    const ffi::AnyBuffer array = (*this)[taken_++];
    if (need == kOptional && array.size_bytes() == 0) return nullptr;
    Require(array.size_bytes() == count * sizeof(T));
    if (taken_ > arguments_.size()) PreferHugePages(array);
    return static_cast<T*>(array.untyped_data());
  }

  void* NextValues(const Shape& shape, Index width, Need need) {
    return Next<std::byte>(shape.slots() * width * (shape.half ? 2 : 4), need);
  }

  template <class Float>
  Weights<Float> NextWeights(const Shape& shape, Need need) {
    const Index width = shape.gates() * shape.hidden;
    const Weights<Float> weights{Next<Float>(shape.inputs * width, need),
                                 Next<Float>(shape.hidden * width, need), Next<Float>(width, need),
                                 Next<Float>(shape.hidden, kOptional)};
    Require(!weights.input_kernel == !weights.bias && !weights.recurrent_kernel == !weights.bias);
    return weights;
  }

  template <class Float>
  States<Float> NextStates(const Shape& shape) {
    const Index count = shape.segments * shape.hidden;
    return {Next<Float>(count, kOptional), Next<Float>(count, kOptional)};
  }

  static void Require(bool holds) {
    if (!holds) throw std::invalid_argument("The arrays do not fit together.");
  }

 private:
  ffi::RemainingArgs arguments_;
  ffi::RemainingRets results_;
  std::size_t taken_ = 0;
};

Layer NextLayer(Arrays& arrays, Index cell, Index segments, Index cores, bool reverse,
                bool replace) {
  enum { kIds, kReset, kDone, kX, kInputKernel, kRecurrentKernel };
  Layer layer{};
  layer.cell = static_cast<CellKind>(cell);
  layer.half = arrays[kX].element_type() == ffi::BF16;
  layer.rows = arrays.Size(kIds, 0), layer.time = arrays.Size(kIds, 1), layer.segments = segments;
  layer.inputs = arrays.Size(kInputKernel, 0), layer.hidden = arrays.Size(kRecurrentKernel, 0);
  layer.cores = cores, layer.reverse = reverse, layer.replace = replace;
  Arrays::Require(segments >= 0 && cores > 0 && layer.inputs > 0 && layer.hidden > 0);
  Arrays::Require(layer.slots() <= std::numeric_limits<std::int32_t>::max());

  layer.ids = arrays.Next<std::int32_t>(layer.slots(), kRequired);
  layer.reset = arrays.Next<std::uint8_t>(layer.slots(), kOptional);
  layer.done = arrays.Next<std::uint8_t>(layer.slots(), kOptional);
  layer.x = arrays.NextValues(layer, layer.inputs, kRequired);
  layer.weights = arrays.NextWeights<const float>(layer, kRequired);
  layer.initial = arrays.NextStates<const float>(layer);
  return layer;
}

void RunPass(bool backward, const Layer& layer, Arrays& arrays, ffi::ThreadPool& pool) {
  const Index recorded = layer.slots() * kRecordPlanes * layer.hidden;
  const auto resources = [&] {
    return Resources{arrays.Next<std::byte>(WorkspaceBytes(layer, backward), kRequired),
                     static_cast<int>(pool.num_threads()),
                     [&](std::function<void()> task) { pool.Schedule(std::move(task)); }};
  };
  void* const y = arrays.NextValues(layer, layer.hidden, kRequired);
  if (!backward) {
    const Outputs outputs{y, arrays.NextStates<float>(layer),
                          arrays.Next<float>(recorded, kOptional)};
    return Forward(layer, outputs, resources());
  }
  const Gradients gradients{y,
                            arrays.Next<float>(recorded, kRequired),
                            arrays.NextValues(layer, layer.hidden, kOptional),
                            arrays.NextStates<const float>(layer),
                            arrays.NextValues(layer, layer.inputs, kOptional),
                            arrays.NextWeights<float>(layer, kOptional),
                            arrays.NextStates<float>(layer)};
  Backward(layer, gradients, resources());
}

XLA_FFI_Error* Handle(bool is_backward, XLA_FFI_CallFrame* frame) {
  const auto handler = [](bool backward) {
    return ffi::Ffi::Bind()
        .Ctx<ffi::ThreadPool>()
        .RemainingArgs()
        .RemainingRets()
        .Attr<Index>("cell")
        .Attr<Index>("segments")
        .Attr<Index>("cores")
        .Attr<bool>("reverse")
        .Attr<bool>("replace")
        .To([=](ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                Index cell, Index segments, Index cores, bool reverse, bool replace) {
          try {
            Arrays arrays(arguments, results);
            RunPass(backward, NextLayer(arrays, cell, segments, cores, reverse, replace), arrays,
                    pool);
            return ffi::Error::Success();
          } catch (const std::exception& error) {
            return ffi::Error::Internal(std::string("seqkit's native kernel: ") + error.what());
          }
        })
        .release();
  };
  static const ffi::Ffi* const handlers[] = {handler(false), handler(true)};
  return handlers[is_backward]->Call(frame);
}

}  // namespace

SEQKIT_EXPORT XLA_FFI_Error* SeqkitForward(XLA_FFI_CallFrame* frame) {
  return Handle(false, frame);
}
SEQKIT_EXPORT XLA_FFI_Error* SeqkitBackward(XLA_FFI_CallFrame* frame) {
  return Handle(true, frame);
}
SEQKIT_EXPORT int SeqkitInterface() { return kInterface; }

SEQKIT_EXPORT std::size_t SeqkitWorkspaceBytes(const Shape* shape, int backward) {
  return WorkspaceBytes(*shape, backward);
}

// Whether this CPU has all that CMakeLists.txt lets the library of that name use. Only the
// portable library is safe to ask.
SEQKIT_EXPORT int SeqkitCpuHas(const char* instruction_set) {
  const std::string_view name = instruction_set;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (name == "avx2") return avx2;
  if (name == "avx512") return avx512;
#if defined(SEQKIT_KNOWS_BF16)
  if (name == "avx512bf16") return avx512 && __builtin_cpu_supports("avx512bf16");
#endif
#elif defined(__aarch64__)
  if (name == "neon") return true;
#endif
  return name == "portable";
}

}  // namespace seqkit
