"""``kernel="native"``: a C++ kernel for a standard LSTM or GRU on a CPU."""

import jax
from jax.interpreters import mlir
from jax.sharding import AxisType

from seqkit._base import hardware
from seqkit.rnn.backends import wrapper
from seqkit.rnn.backends.call import Call, Refusal, Result
from seqkit.rnn.backends.native import library, passes
from seqkit.rnn.backends.standard import unless_standard

DTYPES = ("float32", "bfloat16")
_MOST_SLOTS = 2**31 - 1
# Where the scan was measured to overtake it.
_FEWEST_UNITS, _SMALL_WEIGHTS, _FEWEST_SLOTS, _FEWEST_STEPS = 6, 2**17, 128, 4
_DIVIDED = Refusal("cannot be divided among devices by jit", "Call it inside jax.shard_map")


def declines(call: Call) -> Refusal | None:
    if not call.options.forced and not hardware.on_cpu():
        return Refusal("runs only on a CPU")
    refusal = unless_standard(call) or _unless_arrays_suit(call) or library.unavailable()
    return refusal or (None if call.options.forced else _unless_faster(call))


def run(call: Call) -> Result:
    return wrapper.run(_PASSES, call)


def _unless_arrays_suit(call: Call) -> Refusal | None:
    if call.options.with_states:
        return Refusal("does not do with_states", "Leave that out")
    if (dtype := call.x.values.dtype.name) not in DTYPES:
        return Refusal(f"needs {' or '.join(DTYPES)}, but this call is in {dtype}", "Cast it")
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(call)]
    if any(jax.export.is_symbolic_dim(size) for each in types for size in each.shape):
        return Refusal("needs fixed shapes, but these are symbolic")
    if call.x.segment_ids.size > _MOST_SLOTS or call.cell.input_kernel.size == 0:
        return Refusal(f"needs weights that are not empty, and at most {_MOST_SLOTS:,} slots")
    for mesh in {each.sharding.mesh for each in types}:
        axes = zip(mesh.axis_sizes, mesh.axis_types, strict=True)
        if any(kind == AxisType.Explicit or (kind == AxisType.Auto and n > 1) for n, kind in axes):
            return _DIVIDED
    return None


def _unless_faster(call: Call) -> Refusal | None:
    """The kernel works in vectors of 16 units, and copies the weights at the start of each pass."""
    cell, (rows, time) = call.cell, call.x.segment_ids.shape
    if cell.hidden_size < _FEWEST_UNITS:
        return Refusal(f"is slower than the scan for hidden sizes below {_FEWEST_UNITS}")
    large = cell.input_kernel.size + cell.recurrent_kernel.size > _SMALL_WEIGHTS
    if large and (rows * time < _FEWEST_SLOTS or time < _FEWEST_STEPS):
        return Refusal("is slower than the scan for so few steps of so large a cell")
    return None


def _cannot_lower(context: mlir.LoweringRuleContext) -> Refusal | None:
    module = context.module_context
    if others := [platform for platform in module.platforms if platform != "cpu"]:
        return Refusal(f"runs only on a CPU, but this is compiled for {others[0]!r}")
    if module.lowering_parameters.for_export:
        return Refusal("cannot be exported, since the program must run without seqkit")
    # Inside shard_map the context has a mesh in place of this count, and each device runs its own.
    if getattr(module.axis_context, "num_devices", 1) > 1:
        return _DIVIDED
    return None


_PASSES = wrapper.Passes(passes.forward, passes.backward, _cannot_lower)
