"""The long short-term memory cell."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks
from seqkit._base.arrays import wide
from seqkit.rnn.cells.base import (
    Activation,
    Cell,
    Product,
    activate,
    activation_named,
    check_gates,
    init_kernels,
    materialised,
)
from seqkit.rnn.cells.regularise import LayerNorms, check_norms, normalised, project_normalised


class LSTMState(NamedTuple):
    """An LSTM's hidden state ``h`` and its cell state ``c``, which is float32 or wider."""

    h: Array
    c: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LSTM(Cell):
    """An LSTM cell, with gates in the order i, f, g, o.

    With ``σ`` for ``gate_activation``:

        i, f, g, o = split(x @ input_kernel + h @ recurrent_kernel + bias)
        c = σ(f + p_f * c) * c + σ(i + p_i * c) * activation(g)
        h = σ(o + p_o * c) * cell_activation(c)

    Attributes:
        input_kernel: ``[inputs, 4 * hidden]``.
        recurrent_kernel: ``[hidden, 4 * hidden]``.
        bias: ``[4 * hidden]``.
        peepholes: ``[3, hidden]``, holding ``p_i``, ``p_f`` and ``p_o``, or None.
        gate_activation: A function, or "sigmoid", "tanh", "relu" or "identity".
        activation: The activation of the candidate ``g``, with the same choices.
        cell_activation: The activation of ``c`` before the output gate, with the same choices.
        layer_norm: If given, the results of both matmuls are normalised before the bias is added,
            and so is ``c`` before ``cell_activation``.

    Examples:
        >>> cell = sk.LSTM.init(jax.random.key(0), 3, 8)
        >>> state, y = cell(cell.zero_state(), jnp.ones(3))
        >>> state.c.shape, y.shape
        ((8,), (8,))
    """

    input_kernel: Array
    recurrent_kernel: Array
    bias: Array
    peepholes: Array | None = None
    gate_activation: Activation = dataclasses.field(default="sigmoid", metadata={"static": True})
    activation: Activation = dataclasses.field(default="tanh", metadata={"static": True})
    cell_activation: Activation = dataclasses.field(default="tanh", metadata={"static": True})
    layer_norm: LayerNorms | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("gate_activation", "activation", "cell_activation"):
            activation_named(name, getattr(self, name))

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        peepholes: bool = False,
        layer_norm: bool = False,
        forget_bias: float = 1.0,
        gate_activation: Activation = "sigmoid",
        activation: Activation = "tanh",
        cell_activation: Activation = "tanh",
        dtype: DTypeLike = jnp.float32,
    ) -> LSTM:
        """A new cell with an orthogonal recurrent kernel and ``forget_bias`` stored in ``bias``."""
        kernels = init_kernels(key, input_size, hidden_size, 4, dtype)
        bias = jnp.repeat(jnp.array([0, forget_bias, 0, 0], dtype), hidden_size)
        peeps = jnp.zeros((3, hidden_size), dtype) if peepholes else None
        memory = jnp.stack([jnp.ones(hidden_size, dtype), jnp.zeros(hidden_size, dtype)])
        norms = LayerNorms(jnp.ones_like(bias), jnp.ones_like(bias), memory) if layer_norm else None
        return cls(
            *kernels, bias, peeps, gate_activation, activation, cell_activation, layer_norm=norms
        )

    def check(self) -> None:
        check_gates(self, 4)
        check_norms(self, self.layer_norm, memory=True)
        if self.peepholes is not None:
            checks.shape("peepholes", self.peepholes, (3, self.hidden_size), "[3, hidden]")

    def zero_state(self, *batch: int, dtype: DTypeLike | None = None) -> LSTMState:
        h = super().zero_state(*batch, dtype=dtype)
        return LSTMState(h, super().zero_state(*batch, dtype=wide(h.dtype)))

    def project(self, x: Array) -> Array:
        norms = self.layer_norm
        return super().project(x) if norms is None else project_normalised(self, x, norms.input)

    def step(
        self, state: LSTMState, projected: Array, *products: Product
    ) -> tuple[LSTMState, Array]:
        gate, norms = self.gate_activation, self.layer_norm
        if norms is None:
            z = products[0](state.h, plus=projected)
        else:
            z = projected + normalised(products[0](state.h), norms.recurrent)
        if self.peepholes is None:
            i, f, g, o = activate(z, gate, gate, self.activation, gate)
            c = f * state.c + i * g
        else:
            (z_i, z_f, z_g, z_o), (p_i, p_f, p_o) = jnp.split(z, 4), self.peepholes.astype(z.dtype)
            z = jnp.concatenate([z_i + p_i * state.c, z_f + p_f * state.c, z_g])
            i, f, g = materialised(*activate(z, gate, gate, self.activation))
            c = f * state.c + i * g
            (o,) = activate(z_o + p_o * c, gate)
        c_out = c
        if norms is not None and norms.memory is not None:
            c_out = normalised(c, norms.memory[0]) + norms.memory[1].astype(c.dtype)
        h = (o * activate(c_out, self.cell_activation)[0]).astype(state.h.dtype)
        return LSTMState(h, c), h
