"""``kernel="cudnn"``: cuDNN's fused attention, on a Hopper or later NVIDIA GPU.

cudnn_passes.py packs a call, cudnn_api.py calls JAX's private binding, and cudnn_check.py compares
the result with the definition on the user's device before that device runs a call.
"""

import jax
import jax.extend
from jax import Array
from jax.interpreters import mlir
from jax.sharding import AxisType

from seqkit._base import hardware
from seqkit._base.arrays import is_symbolic
from seqkit.kernels import wrapper
from seqkit.kernels.choice import Refusal
from seqkit.ops.attention import cudnn_api, cudnn_check, cudnn_passes, xla
from seqkit.ops.attention.call import Call

_PLATFORM = "cuda"
_DTYPES = ("bfloat16", "float16")
_WIDEST_HEAD = 256
# cuDNN keeps a float32 for each sequence, head and slot. "auto" allows this many bytes of them, or
# this multiple of the queries' bytes if that is more.
_STATISTICS_BYTES, _STATISTICS_RATIO = 2**27, 4
_DIVIDED = Refusal("cannot be divided among devices by jit", "Call it inside jax.shard_map")


def declines(call: Call) -> Refusal | None:
    device = jax.extend.backend.get_default_device()
    has_gpu = _PLATFORM in device.client.platform_version.lower()
    if call.options.kernel == "auto" and (hardware.on_cpu() or not has_gpu):
        return Refusal("runs only on an NVIDIA GPU")
    if (
        refusal := _unsupported_options(call)
        or _unsupported_arrays(call)
        or cudnn_api.unavailable()
    ):
        return refusal
    if not has_gpu:  # It was asked for by name, and may be compiled for a GPU that is elsewhere.
        return None
    if float(getattr(device, "compute_capability", "9.0")) < 9:
        return Refusal(f"needs a Hopper or later GPU, but this is {device.device_kind}")
    q, options = call.queries.values, call.options
    kind = q.dtype, q.shape[3], options.causal, cudnn_passes.effective_window(call) is not None
    if failure := cudnn_check.failure(run, device, *kind):
        return Refusal(f"failed its check against plain JAX on {device.device_kind}: {failure}")
    return None


def run(call: Call) -> Array:
    return wrapper.run(_DEFINITION, _PASSES, call.options.kernel, call)


def _unsupported_options(call: Call) -> Refusal | None:
    if call.cache is not None:
        return Refusal("cannot read a KV cache")
    if call.offset is not None:
        return Refusal("takes no offset")
    if call.lookahead is not None:
        return Refusal("takes no window and no flags with causal=False")
    if call.lookback is not None:
        return Refusal("takes no reset or done flags", "Make each episode a sequence")
    if call.options.window is not None and not call.options.causal:
        return Refusal("has a sliding window only with causal=True")
    return None


def _unsupported_arrays(call: Call) -> Refusal | None:
    assert call.keys_values is not None
    q, (k, v) = call.queries.values, call.keys_values.values
    if q.dtype.name not in _DTYPES:
        return Refusal(f"needs {' or '.join(_DTYPES)}, but this call is in {q.dtype}", "Cast it")
    if is_symbolic(*q.shape, *v.shape, call.queries.num_segments):
        return Refusal("needs fixed shapes, but these are symbolic")
    if 0 in (q.size, v.size, call.queries.num_segments):
        return Refusal("needs arrays that are not empty")
    heads, width = q.shape[2:]
    if not v.shape[3] == width <= _WIDEST_HEAD:
        widths = f"but they have {width} and {v.shape[3]}"
        return Refusal(f"needs keys and values of one width up to {_WIDEST_HEAD}, {widths}")
    query_slots, key_slots = (a.shape[0] * a.shape[1] for a in (q, k))
    if call.options.window is not None and query_slots > key_slots:
        return Refusal("has a sliding window only if the keys have as many slots as the queries")
    if cudnn_passes.packed_size(max(query_slots, key_slots), heads, width) >= 2**31:
        return Refusal("counts elements in int32, which this batch would overflow", "Split it")
    statistics = 4 * call.queries.num_segments * heads * query_slots
    allowed = max(_STATISTICS_BYTES, _STATISTICS_RATIO * q.nbytes)
    if call.options.kernel == "auto" and statistics > allowed:
        problem = f"would keep {statistics >> 20} MiB of softmax statistics for so many sequences"
        return Refusal(problem, "Lower num_segments")
    for mesh in {jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(call)}:
        axes = zip(mesh.axis_sizes, mesh.axis_types, strict=True)
        if any(kind == AxisType.Explicit or (kind == AxisType.Auto and n > 1) for n, kind in axes):
            return _DIVIDED
    return None


def _cannot_lower(context: mlir.LoweringRuleContext) -> Refusal | None:
    module = context.module_context
    if others := [platform for platform in module.platforms if platform != _PLATFORM]:
        return Refusal(f"runs only on an NVIDIA GPU, but this is compiled for {others[0]!r}")
    if module.lowering_parameters.for_export:
        return Refusal("cannot be exported, since the device that runs it must be checked first")
    # Inside shard_map the context has a mesh in place of this count, and each device runs its own.
    return _DIVIDED if getattr(module.axis_context, "num_devices", 1) > 1 else None


# With every field as a weight, vmap runs one batch after another. A single joined batch could pass
# the limits on size that were checked above.
_DEFINITION = xla.DEFINITION._replace(weights=Call._fields)
_PASSES = wrapper.Passes(cudnn_passes.forward, cudnn_passes.backward, _cannot_lower)
