"""``selective_scan`` in C++. Arrays are passed in the order that native/selective_scan reads."""

from collections.abc import Sequence

import numpy as np
from jax import Array

from seqkit.kernels import native, wrapper
from seqkit.kernels.choice import Refusal
from seqkit.kernels.library import Direction, Library
from seqkit.kernels.native import Type
from seqkit.ragged import assemble
from seqkit.rnn.selective_scan import xla
from seqkit.rnn.selective_scan.call import Call, Result, Selection

LIBRARY = Library("selective_scan", interface=1)
_BLOCK = 32  # As kBlock in native/selective_scan/kernel.cc.


def declines(call: Call) -> Refusal | None:
    if call.rates.size == 0:
        return Refusal("needs a state that is not empty")
    return native.cannot_take(LIBRARY, "auto", call, call.rates.dtype)


def run(call: Call) -> Result:
    return wrapper.run(_DEFINITION, _PASSES, "auto", call)


def _forward(keep: bool, call: Call) -> tuple[Result, Array | None]:
    blocks = -(-call.x.segment_ids.size // _BLOCK)
    results = [
        Type(call.x.values.values.shape, np.float32),
        Type((call.x.num_segments, *call.rates.shape), np.float32),
        # Some of these are never written. Typed as integers, they cannot look like NaN.
        Type((blocks, *call.rates.shape), np.uint32) if keep else None,
    ]
    y, finals, checkpoints = _run("forward", call, [], results)
    return (finals, y), checkpoints


def _backward(wanted: Call, call: Call, result: Result, checkpoints: Array, d: Result) -> Call:
    results = [Type(a.shape, np.float32) for a in (*call.x.values, call.rates, result[0])]
    *d_steps, d_rates, d_initial = _run("backward", call, [checkpoints, d[1], d[0]], results)
    x = assemble(Selection(*d_steps), call.x.segment_ids, call.x.segment_mask)
    return call._replace(x=x, rates=d_rates, initial=None if call.initial is None else d_initial)


def _run(
    direction: Direction, call: Call, more: Sequence[Array | None], results: Sequence[Type | None]
) -> list[Array]:
    x, rates, initial, reset, done = call
    # The fields of Shape in native/selective_scan/kernel.cc.
    shape = *x.segment_ids.shape, x.num_segments, *rates.shape[::-1], native.cores()
    arrays = [x.segment_ids, reset, done, *x.values, rates, initial, *more]
    return native.run_pass(LIBRARY, direction, shape, arrays, results)


_DEFINITION = wrapper.Definition("xla", xla.run, weights=("rates",))
_PASSES = wrapper.Passes(_forward, _backward, native.cannot_lower)
