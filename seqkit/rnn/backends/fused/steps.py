"""The pointwise work of a step, forward and backward, as plain functions of float32 tiles.

Both cells take one form. Four *gates*, before their activations, are each an input plus perhaps a
recurrent product, and one *memory* passes from step to step.

    Cell    Gates                        With a product     Memory
    LSTM    i, f, g, o                   all                c
    GRU     r, z, h @ W_n + bias, x_n    the first three    h

The derivatives are written out, because Mosaic cannot lower what ``jax.vjp`` makes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit.rnn.cells.base import activation_named

ROWS, UNITS = 8, 64
"""A tile: the least that a tensor core multiplies."""

Planes: TypeAlias = Sequence[Array]
Step: TypeAlias = Callable[[Array, Array, Sequence[Planes], Planes], tuple[Array, Sequence[Planes]]]
"""``(carry, cut, inputs, products) -> (carry, outputs)``."""

_sigmoid = activation_named("gate_activation", "sigmoid")


PullBack: TypeAlias = Callable[[Array, Array], tuple[Planes, Array]]
"""From the gradients of a step's ``h`` and memory, to those of its gates and the memory before."""


class Form(NamedTuple):
    update: Callable[[Planes, Array], tuple[Array, Array, PullBack]]
    """``(gates, memory) -> (h, memory, pull_back)``."""
    own_memory: bool
    """Whether the memory is a float32 stream apart from ``h``."""


def _lstm(gates: Planes, before: Array) -> tuple[Array, Array, PullBack]:
    i, f, g, o = _sigmoid(gates[0]), _sigmoid(gates[1]), jnp.tanh(gates[2]), _sigmoid(gates[3])
    c = f * before + i * g
    shown = jnp.tanh(c)

    def pull_back(d_h: Array, d_c: Array) -> tuple[Planes, Array]:
        d_c += d_h * (o * (1 - shown * shown))
        through_c = g * i * (1 - i), before * f * (1 - f), i * (1 - g * g)
        return [*(d_c * slope for slope in through_c), d_h * (shown * o * (1 - o))], d_c * f

    return o * shown, c, pull_back


def _gru(sign: int, gates: Planes, before: Array) -> tuple[Array, Array, PullBack]:
    """``z`` is the share to keep. A ``sign`` of -1 makes the gate the share to replace."""
    r, z, h_n = _sigmoid(gates[0]), _sigmoid(sign * gates[1]), gates[2]
    n = jnp.tanh(gates[3] + r * h_n)
    h = z * before + (1 - z) * n

    def pull_back(d_output: Array, d_memory: Array) -> tuple[Planes, Array]:
        d_h = d_output + d_memory
        d_n, d_z = d_h * ((1 - z) * (1 - n * n)), d_h * (sign * (before - n) * z * (1 - z))
        return [d_n * (h_n * r * (1 - r)), d_z, d_n * r, d_n], d_h * z

    return h, h, pull_back


LSTM_FORM = Form(_lstm, own_memory=True)
GRU_FORMS = {
    "keep": Form(functools.partial(_gru, 1), own_memory=False),
    "replace": Form(functools.partial(_gru, -1), own_memory=False),
}


def forward(form: Form, dtype: DTypeLike) -> Step:
    """Reads the gates' inputs and perhaps a starting memory. Writes ``h`` and any own memory."""

    def step(
        memory: Array, cut: Array, inputs: Sequence[Planes], products: Planes
    ) -> tuple[Array, Sequence[Planes]]:
        gates, *start = map(list, inputs)
        memory = jnp.where(cut, start[0][0], memory) if start else _unless(cut, memory)
        for k, product in enumerate(products):
            gates[k] += _unless(cut, product)
        h, memory, _ = form.update(gates, memory)
        if form.own_memory:
            return memory, [[h], [memory]]
        # Rounded, it is the state that the backward pass and the next chunk will see.
        return memory.astype(dtype).astype(jnp.float32), [[h]]

    return step


def backward(form: Form, with_start: bool) -> Step:
    """Reads the whole gates, the memory before them, and the gradients of the step's outputs.

    It writes the gradient of the gates and, ``with_start``, that of the memory before them.
    """

    def step(
        d_memory: Array, cut: Array, inputs: Sequence[Planes], products: Planes
    ) -> tuple[Array, Sequence[Planes]]:
        gates, (before,), (d_h,), *direct = inputs
        *_, pull_back = form.update(gates, before)
        d_memory = _unless(cut, d_memory) + direct[0][0] if direct else _unless(cut, d_memory)
        d_gates, d_before = pull_back(d_h + _unless(cut, products[0]), d_memory)
        return d_before, [d_gates, [d_before]] if with_start else [d_gates]

    return step


def _unless(cut: Array, value: Array) -> Array:
    """Selects, where multiplying by zero would let a NaN into the next sequence."""
    return jnp.where(cut, jnp.zeros_like(value), value)
