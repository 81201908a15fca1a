// The C interface that Python and XLA call. It is linked into every operation's library, and is the
// only file that includes XLA's headers.
#include "xla/ffi/api/ffi.h"

#include <string_view>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "core/operation.h"

#define SEQKIT_EXPORT extern "C" __attribute__((visibility("default")))

namespace seqkit {
namespace {

namespace ffi = xla::ffi;

// XLA's large buffers are usually freshly mapped, and faulting them in 4 KiB at a time would cost a
// quarter of a pass. This is only a hint to the kernel, and NumPy gives the same one.
void PreferHugePages([[maybe_unused]] ffi::AnyBuffer array) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kHugePage = 1 << 21;
  const auto begin = reinterpret_cast<std::uintptr_t>(array.untyped_data());
  const auto first = (begin + kHugePage - 1) & -kHugePage,
             end = (begin + array.size_bytes()) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// The last result is the workspace.
void RunPass(bool backward, ffi::ThreadPool& pool, ffi::RemainingArgs arguments,
             ffi::RemainingRets results, Attributes attributes) {
  Require(results.size() > 0);
  Arrays arrays;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const ffi::AnyBuffer array = arguments.get<ffi::AnyBuffer>(i).value();
    arrays.Add(array.untyped_data(), array.size_bytes());
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer array = *results.get<ffi::AnyBuffer>(i).value();
    PreferHugePages(array);
    if (i + 1 < results.size()) arrays.Add(array.untyped_data(), array.size_bytes());
  }
  const ffi::AnyBuffer workspace = *results.get<ffi::AnyBuffer>(results.size() - 1).value();
  Require(workspace.size_bytes() == operation::WorkspaceBytes(attributes, backward));
  const Resources resources{static_cast<std::byte*>(workspace.untyped_data()),
                            static_cast<int>(pool.num_threads()),
                            [&](std::function<void()> task) { pool.Schedule(std::move(task)); }};
  operation::Run(attributes, backward, arrays, resources);
}

XLA_FFI_Error* Handle(bool is_backward, XLA_FFI_CallFrame* frame) {
  const auto handler = [](bool backward) {
    return ffi::Ffi::Bind()
        .Ctx<ffi::ThreadPool>()
        .RemainingArgs()
        .RemainingRets()
        .Attr<ffi::Span<const Index>>("attributes")
        .To([=](ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                ffi::Span<const Index> attributes) {
          try {
            RunPass(backward, pool, arguments, results, {attributes.begin(), attributes.size()});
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
SEQKIT_EXPORT int SeqkitInterface() { return operation::kInterface; }

// No exception may reach Python. Invalid attributes are reported later, by the call itself.
SEQKIT_EXPORT std::size_t SeqkitWorkspaceBytes(const Index* attributes, int count, int backward) {
  try {
    return operation::WorkspaceBytes({attributes, static_cast<std::size_t>(count)}, backward);
  } catch (const std::exception&) {
    return 0;
  }
}

// Whether this CPU has every feature that CMakeLists.txt enables for the named instruction set.
// Call this only in the portable library, since the others may not run on this CPU at all.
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
