"""The elementwise part of a step, forward and backward, as plain functions of float32 tiles.

Both cells are expressed in one form. There are four *gates*, whose pre-activations are each an
input plus, for most, a recurrent matmul. One *memory* is carried from step to step.

    Cell    Gates                        With a matmul      Memory
    LSTM    i, f, g, o                   all                c
    GRU     r, z, h @ W_n + bias, x_n    the first three    h

The derivatives are written by hand, because Mosaic cannot lower the code that ``jax.vjp`` produces.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit.rnn.cells.base import activation_named

ROWS, UNITS = 8, 64
"""The size of a tile, which is the smallest that a tensor core multiplies."""

Planes: TypeAlias = Sequence[Array]
Step: TypeAlias = Callable[[Array, Array, Sequence[Planes], Planes], tuple[Array, Sequence[Planes]]]
"""``(carry, cut, inputs, products) -> (carry, outputs)``. ``cut`` marks sequence boundaries."""

_sigmoid = activation_named("gate_activation", "sigmoid")


PullBack: TypeAlias = Callable[[Array, Array], tuple[Planes, Array]]
"""Maps the gradients of a step's ``h`` and memory to those of its gates and previous memory."""


class Form(NamedTuple):
    update: Callable[[Planes, Array], tuple[Array, Array, PullBack]]
    """``(gates, memory) -> (h, memory, pull_back)``."""
    separate_memory: bool
    """Whether the memory is stored separately from ``h``, in float32."""


def _lstm(gates: Planes, before: Array) -> tuple[Array, Array, PullBack]:
    i, f, g, o = _sigmoid(gates[0]), _sigmoid(gates[1]), jnp.tanh(gates[2]), _sigmoid(gates[3])
    c = f * before + i * g
    tanh_c = jnp.tanh(c)

    def pull_back(d_h: Array, d_c: Array) -> tuple[Planes, Array]:
        d_c += d_h * (o * (1 - tanh_c * tanh_c))
        through_c = g * i * (1 - i), before * f * (1 - f), i * (1 - g * g)
        return [*(d_c * slope for slope in through_c), d_h * (tanh_c * o * (1 - o))], d_c * f

    return o * tanh_c, c, pull_back


def _gru(sign: int, gates: Planes, before: Array) -> tuple[Array, Array, PullBack]:
    """``z`` is the fraction of the state to keep. With ``sign=-1``, the gate gives ``1 - z``."""
    r, z, h_n = _sigmoid(gates[0]), _sigmoid(sign * gates[1]), gates[2]
    n = jnp.tanh(gates[3] + r * h_n)
    h = z * before + (1 - z) * n

    def pull_back(d_output: Array, d_memory: Array) -> tuple[Planes, Array]:
        d_h = d_output + d_memory
        d_n, d_z = d_h * ((1 - z) * (1 - n * n)), d_h * (sign * (before - n) * z * (1 - z))
        return [d_n * (h_n * r * (1 - r)), d_z, d_n * r, d_n], d_h * z

    return h, h, pull_back


LSTM_FORM = Form(_lstm, separate_memory=True)
GRU_FORMS = {
    "keep": Form(functools.partial(_gru, 1), separate_memory=False),
    "replace": Form(functools.partial(_gru, -1), separate_memory=False),
}


def forward(form: Form, dtype: DTypeLike) -> Step:
    """Builds the forward step.

    It reads the gates' inputs and any initial memory, and writes ``h`` and any separate memory.
    """

    def step(
        memory: Array, cut: Array, inputs: Sequence[Planes], products: Planes
    ) -> tuple[Array, Sequence[Planes]]:
        gates, *start = map(list, inputs)
        memory = jnp.where(cut, start[0][0], memory) if start else _zero_where(cut, memory)
        for k, product in enumerate(products):
            gates[k] += _zero_where(cut, product)
        h, memory, _ = form.update(gates, memory)
        if form.separate_memory:
            return memory, [[h], [memory]]
        # Round the state, so that it equals what the backward pass and the next chunk will see.
        return memory.astype(dtype).astype(jnp.float32), [[h]]

    return step


def backward(form: Form, with_start: bool) -> Step:
    """Builds the backward step.

    It reads the gates' pre-activations, the previous memory and the gradients of the step's
    outputs. It writes the gates' gradients and, if ``with_start``, the previous memory's gradient.
    """

    def step(
        d_memory: Array, cut: Array, inputs: Sequence[Planes], products: Planes
    ) -> tuple[Array, Sequence[Planes]]:
        gates, (before,), (d_h,), *direct = inputs
        *_, pull_back = form.update(gates, before)
        d_memory = (
            _zero_where(cut, d_memory) + direct[0][0] if direct else _zero_where(cut, d_memory)
        )
        d_gates, d_before = pull_back(d_h + _zero_where(cut, products[0]), d_memory)
        return d_before, [d_gates, [d_before]] if with_start else [d_gates]

    return step


def _zero_where(cut: Array, value: Array) -> Array:
    """Uses a select, since multiplying by zero would let a NaN into the next sequence."""
    return jnp.where(cut, jnp.zeros_like(value), value)
