"""``causal_conv`` in C++. The arrays are passed in the order that native/convolution reads them."""

from collections.abc import Sequence

from jax import Array

from seqkit.kernels import native, wrapper
from seqkit.kernels.choice import Refusal
from seqkit.kernels.library import Direction, Library
from seqkit.kernels.native import Type
from seqkit.ops.convolution import xla
from seqkit.ops.convolution.call import Call
from seqkit.ragged import assemble

LIBRARY = Library("convolution", interface=1)


def declines(call: Call) -> Refusal | None:
    return native.cannot_take(LIBRARY, "auto", call, call.x.values.dtype)


def run(call: Call) -> Array:
    return wrapper.run(_DEFINITION, _PASSES, "auto", call)


def _forward(keep: bool, call: Call) -> tuple[Array, None]:
    return _run("forward", call, [], [Type(call.x.values.shape, call.x.values.dtype)])[0], None


def _backward(wanted: Call, call: Call, y: Array, residuals: None, d_y: Array) -> Call:
    results = native.types_if(_floats(wanted), _floats(call))
    d_x, d_kernel, d_bias, d_initial = _run("backward", call, [d_y], results)
    x = assemble(d_x, call.x.segment_ids, call.x.segment_mask)
    return Call(x, d_kernel, d_bias, d_initial, call.reach)


def _floats(call: Call) -> list[Array | None]:
    return [call.x.values, call.kernel, call.silu_bias, call.initial]


def _run(
    direction: Direction, call: Call, more: Sequence[Array], results: Sequence[Type | None]
) -> list[Array]:
    x = call.x
    # The fields of Shape in native/convolution/kernel.cc.
    shape = *x.segment_ids.shape, x.num_segments, *call.kernel.shape[::-1], native.cores()
    arrays = [x.segment_ids, call.reach, *_floats(call), *more]
    return native.run_pass(LIBRARY, direction, shape, arrays, results)


_DEFINITION = wrapper.Definition("xla", xla.run, weights=("kernel", "silu_bias"))
_PASSES = wrapper.Passes(_forward, _backward, native.cannot_lower)
