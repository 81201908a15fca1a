"""The gated recurrent unit."""

from __future__ import annotations

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks
from seqkit._base.arrays import PyTree, widen
from seqkit.ops.matmul import split_columns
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

Update = Literal["keep", "replace"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class GRU(Cell):
    """A GRU cell, with gates in the order r, z, n. Its state is its output.

    With ``σ`` for ``gate_activation``, and ``W_r, W_z, W_n`` for the recurrent kernel's thirds:

        x_r, x_z, x_n = split(x @ input_kernel + bias)
        r, z = σ(x_r + h @ W_r), σ(x_z + h @ W_z)
        n = activation(x_n + r * (h @ W_n + recurrent_bias))    # reset_after: PyTorch, cuDNN
        n = activation(x_n + (r * h) @ W_n)                     # otherwise: Paddle
        h = z * h + (1 - z) * n                                 # update="keep"
        h = (1 - z) * h + z * n                                 # update="replace"

    Attributes:
        input_kernel: ``[inputs, 3 * hidden]``.
        recurrent_kernel: ``[hidden, 3 * hidden]``.
        bias: ``[3 * hidden]``.
        recurrent_bias: ``[hidden]`` or None. Only with ``reset_after``.
        gate_activation: A function, or "sigmoid", "tanh", "relu" or "identity".
        activation: The activation of the candidate ``n``, with the same choices.
        reset_after: Whether ``r`` is applied after the recurrent matmul or before it.
        update: Whether ``z`` is the share of the state to "keep" or to "replace".
        layer_norm: If given, the result of each matmul is normalised before its bias is added: the
            columns of ``r`` and ``z`` together, and those of ``n`` separately.

    Examples:
        >>> cell = sk.GRU.init(jax.random.key(0), 3, 8)
        >>> state, y = cell(cell.zero_state(), jnp.ones(3))
        >>> state.shape
        (8,)
    """

    input_kernel: Array
    recurrent_kernel: Array
    bias: Array
    recurrent_bias: Array | None = None
    gate_activation: Activation = dataclasses.field(default="sigmoid", metadata={"static": True})
    activation: Activation = dataclasses.field(default="tanh", metadata={"static": True})
    reset_after: bool = dataclasses.field(default=True, metadata={"static": True})
    update: Update = dataclasses.field(default="keep", metadata={"static": True})
    layer_norm: LayerNorms | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("gate_activation", "activation"):
            activation_named(name, getattr(self, name))
        checks.choice("update", self.update, ("keep", "replace"))

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        gate_activation: Activation = "sigmoid",
        activation: Activation = "tanh",
        reset_after: bool = True,
        update: Update = "keep",
        layer_norm: bool = False,
        dtype: DTypeLike = jnp.float32,
    ) -> GRU:
        """A new cell with an orthogonal recurrent kernel and zero biases."""
        kernels = init_kernels(key, input_size, hidden_size, 3, dtype)
        bias = jnp.zeros(3 * hidden_size, dtype)
        second = jnp.zeros(hidden_size, dtype) if reset_after else None
        norms = LayerNorms(jnp.ones_like(bias), jnp.ones_like(bias)) if layer_norm else None
        return cls(
            *kernels,
            bias,
            second,
            gate_activation,
            activation,
            reset_after,
            update,
            layer_norm=norms,
        )

    def check(self) -> None:
        check_gates(self, 3)
        check_norms(self, self.layer_norm, memory=False)
        if self.recurrent_bias is None:
            return
        if not self.reset_after:
            raise ValueError(
                "recurrent_bias was given with reset_after=False, where it is an ordinary bias. "
                "Add it to the last third of bias, and pass recurrent_bias=None."
            )
        checks.shape("recurrent_bias", self.recurrent_bias, (self.hidden_size,), "[hidden]")

    def project(self, x: Array) -> PyTree:
        norms, split = self.layer_norm, [2 * self.hidden_size]
        projected = (
            super().project(x) if norms is None else project_normalised(self, x, norms.input, split)
        )
        return projected if self.reset_after else jnp.split(projected, split)

    def recurrent_kernels(self) -> tuple[Array, ...]:
        if self.reset_after:
            return (self.recurrent_kernel,)
        return tuple(split_columns(self.recurrent_kernel, [2 * self.hidden_size]))

    def step(self, state: Array, projected: PyTree, *products: Product) -> tuple[Array, Array]:
        h, gate, split = widen(state), self.gate_activation, [2 * self.hidden_size]
        gains = None if self.layer_norm is None else jnp.split(self.layer_norm.recurrent, split)

        def add(k: int, h: Array, x: Array) -> Array:
            return (
                products[k](h, plus=x)
                if gains is None
                else x + normalised(products[k](h), gains[k])
            )

        if self.reset_after:
            x_rz, x_n = jnp.split(projected, split)
            parts = jnp.split(products[0](state), split)
            h_rz, h_n = parts if gains is None else map(normalised, parts, gains)
            if self.recurrent_bias is not None:
                h_n += self.recurrent_bias.astype(h.dtype)
            r, z = activate(x_rz + h_rz, gate, gate)
            (n,) = activate(x_n + r * h_n, self.activation)
        else:
            r, z = activate(add(0, state, projected[0]), gate, gate)
            (n,) = activate(add(1, r * h, projected[1]), self.activation)
        z, n = materialised(z, n)
        h = z * h + (1 - z) * n if self.update == "keep" else (1 - z) * h + z * n
        h = h.astype(state.dtype)
        return h, h
