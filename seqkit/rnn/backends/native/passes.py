"""The hand-written kernel's two passes. Arrays are ordered as in native/rnn/operation.cc."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base.arrays import PyTree
from seqkit.kernels import native
from seqkit.kernels.library import Direction, Library
from seqkit.kernels.native import Type
from seqkit.ragged import assemble
from seqkit.rnn.backends.call import Call, Result
from seqkit.rnn.cells.gru import GRU
from seqkit.rnn.cells.lstm import LSTM, LSTMState

LIBRARY = Library("rnn", interface=2)
_WEIGHTS = ("input_kernel", "recurrent_kernel", "bias", "recurrent_bias")
_RECORD_PLANES = 5  # As kRecordPlanes in native/rnn/layer.h.


def forward(keep: bool, call: Call) -> tuple[Result, Array | None]:
    cell, x = call.cell, call.x
    slots, hidden = x.segment_ids.size, cell.hidden_size
    zero = jax.eval_shape(lambda: cell.zero_state(x.num_segments, dtype=x.values.dtype))
    results = [
        Type((*x.segment_ids.shape, hidden), x.values.dtype),
        *_float32_types(_h_and_c(zero)),
        # Rows past the last real token are never written. Integers keep NaN checks quiet about
        # them.
        Type((slots, _RECORD_PLANES * hidden), np.uint32) if keep else None,
    ]
    y, h, c, record = _run("forward", call, [], results)
    return (_cast_like(zero, _state(h, c)), y), record


def backward(wanted: Call, call: Call, result: Result, record: Array, d: Result) -> Call:
    cell, x = call.cell, call.x
    weights = _weights(cell) if any(jax.tree.leaves(wanted.cell)) else [None] * len(_WEIGHTS)
    results = [
        Type(x.values.shape, x.values.dtype) if wanted.x.values else None,
        *_float32_types([*weights, *_h_and_c(call.initial)]),
    ]
    given = [result[1], record, d[1], *_in_float32(_h_and_c(d[0]))]
    d_x, *d_weights, d_h, d_c = _run("backward", call, given, results)
    named = {name: leaf for name, leaf in zip(_WEIGHTS, d_weights, strict=True) if leaf is not None}
    return call._replace(
        cell=_cast_like(cell, dataclasses.replace(cell, **named)),
        x=assemble(d_x, x.segment_ids, x.segment_mask),
        initial=_cast_like(call.initial, _state(d_h, d_c)),
    )


def _run(
    direction: Direction, call: Call, more: Sequence[Array | None], results: Sequence[Type | None]
) -> list[Array | None]:
    cell, x, initial, reset, done, _, options, *_ = call
    arrays = [x.segment_ids, reset, done, x.values]
    arrays += [*_in_float32([*_weights(cell), *_h_and_c(initial)]), *more]
    kind = 0 if isinstance(cell, LSTM) else 1 if cell.reset_after else 2
    half = x.values.dtype == jnp.bfloat16
    replace = isinstance(cell, GRU) and cell.update == "replace"
    # The fields of Shape in native/rnn/layer.h.
    sizes = *x.segment_ids.shape, x.num_segments, cell.input_size, cell.hidden_size
    shape = kind, half, *sizes, native.cores(), options.reverse, replace
    return native.run_pass(LIBRARY, direction, shape, arrays, results)


def _weights(cell: LSTM | GRU) -> list[Array | None]:
    return [getattr(cell, name, None) for name in _WEIGHTS]


def _h_and_c(state: LSTMState | Array | None) -> list[Array | None]:
    return list(state) if isinstance(state, LSTMState) else [state, None]


def _state(h: Array | None, c: Array | None) -> LSTMState | Array | None:
    return h if h is None or c is None else LSTMState(h, c)


def _in_float32(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), tree)


def _float32_types(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: Type(leaf.shape, np.float32), tree)


def _cast_like(like: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda reference, leaf: leaf.astype(reference.dtype), like, tree)
