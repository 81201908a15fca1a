"""``kernel="native"``: ``linear_attention`` in C++."""

from collections.abc import Sequence

import numpy as np
from jax import Array

from seqkit.kernels import native, wrapper
from seqkit.kernels.choice import Refusal
from seqkit.kernels.library import Direction, Library
from seqkit.kernels.native import Type
from seqkit.ragged import assemble
from seqkit.rnn.linear_attention import xla
from seqkit.rnn.linear_attention.call import Call, Result, Steps

LIBRARY = Library("linear_attention", interface=1)
_BLOCK = 32  # As kBlock in native/linear_attention/call.h.
_Residuals = tuple[Array | None, Array | None]


def declines(call: Call) -> Refusal | None:
    steps = call.x.values
    if 0 in steps.keys.shape[2:] + steps.values.shape[2:]:
        return Refusal("needs at least one head, and head sizes above zero")
    return native.cannot_take(LIBRARY, call.options.kernel, call, steps.keys.dtype)


def run(call: Call) -> Result:
    return wrapper.run(_DEFINITION, _PASSES, call.options.kernel, call)


def _forward(keep: bool, call: Call) -> tuple[Result, _Residuals]:
    x, (_, k, v, _, beta, _) = call.x, call.x.values
    state = v.shape[2], k.shape[3], v.shape[3]
    results = [
        Type(v.shape, v.dtype),
        Type((x.num_segments, *state), v.dtype),
        # Parts of these two are never written. Typed as integers, they cannot look like NaN.
        Type(v.shape, np.uint32) if keep and beta is not None else None,
        Type((-(-x.segment_ids.size // _BLOCK), *state), np.uint32) if keep else None,
    ]
    y, finals, errors, checkpoints = _run("forward", call, [], results)
    return (finals, y), (errors, checkpoints)


def _backward(wanted: Call, call: Call, result: Result, residuals: _Residuals, d: Result) -> Call:
    def floats(call: Call) -> list[Array | None]:
        return [*call.x.values[:5], call.initial, call.reset_to]

    results = native.types_if(floats(wanted), floats(call))
    *d_steps, d_initial, d_reset_to = _run("backward", call, [*residuals, d[1], d[0]], results)
    x = assemble(Steps._make([*d_steps, None]), call.x.segment_ids, call.x.segment_mask)
    return Call(x, d_initial, d_reset_to, call.options)


def _run(
    direction: Direction, call: Call, more: Sequence[Array | None], results: Sequence[Type | None]
) -> list[Array]:
    x, initial, reset_to, options = call
    q, k, v, log_decay, beta, cut = x.values
    # The fields of Shape in native/linear_attention/call.h.
    sizes = *x.segment_ids.shape, x.num_segments, v.shape[2], *k.shape[2:], v.shape[3]
    decays = 0 if log_decay is None else log_decay.shape[3]
    shape = *sizes, decays, beta is not None, options.reverse, native.cores()
    arrays = [x.segment_ids, cut, q, k, v, log_decay, beta, initial, reset_to, *more]
    return native.run_pass(LIBRARY, direction, shape, arrays, results)


_DEFINITION = wrapper.Definition("xla", xla.run, weights=())
_PASSES = wrapper.Passes(_forward, _backward, native.cannot_lower)
