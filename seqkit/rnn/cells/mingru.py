"""Cells that are linear in their state: their base class, ``Affine``, and the minimal GRU."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks
from seqkit._base.arrays import widen
from seqkit.rnn.cells.base import Cell, Product, activate, init_kernels


class LinearCell(Cell):
    """A cell whose step is ``h = a * h + b``, with ``a`` and ``b`` computed by ``project``.

    Its state accumulates over many steps, so it is float32 or wider.
    """

    def zero_state(self, *batch: int, dtype: DTypeLike | None = None) -> Array:
        return widen(super().zero_state(*batch, dtype=dtype))

    def recurrent_kernels(self) -> tuple[Array, ...]:
        return ()

    def step(
        self, state: Array, projected: tuple[Array, Array], *products: Product
    ) -> tuple[Array, Array]:
        a, b = projected
        h = widen(a) * state + widen(b)
        return h, h.astype(b.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Affine(LinearCell):
    """The cell of ``linear_recurrence``. It has no weights, and its input is ``(a, b)`` itself."""

    state_shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def zero_state(self, *batch: int, dtype: DTypeLike | None = None) -> Array:
        return jnp.zeros((*batch, *self.state_shape), dtype)

    def project(self, x: tuple[Array, Array]) -> tuple[Array, Array]:
        return x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MinGRU(LinearCell):
    """The minimal GRU of Feng et al. (arXiv:2410.01201), whose gate does not read the state:

        z, n = split(x @ input_kernel + bias)
        h = (1 - sigmoid(z)) * h + sigmoid(z) * n

    Attributes:
        input_kernel: ``[inputs, 2 * hidden]``.
        bias: ``[2 * hidden]``.

    Examples:
        >>> cell = sk.MinGRU.init(jax.random.key(0), 3, 8)
        >>> sk.dynamic_rnn(cell, sk.pack([np.ones((5, 3))]), parallel=True)[0].shape
        (1, 8)
    """

    input_kernel: Array
    bias: Array

    @classmethod
    def init(
        cls, key: Array, input_size: int, hidden_size: int, *, dtype: DTypeLike = jnp.float32
    ) -> MinGRU:
        """A new cell with a Glorot-uniform kernel and a zero bias."""
        kernel, _ = init_kernels(key, input_size, hidden_size, 2, dtype)
        return cls(kernel, jnp.zeros(2 * hidden_size, dtype))

    @property
    def hidden_size(self) -> int:
        return self.input_kernel.shape[-1] // 2

    def check(self) -> None:
        width = 2 * self.hidden_size
        checks.shape(
            "input_kernel",
            self.input_kernel,
            (self.input_kernel.shape[0], width),
            "[inputs, 2 * hidden]",
        )
        checks.shape("bias", self.bias, (width,), "[2 * hidden]")

    def project(self, x: Array) -> tuple[Array, Array]:
        z, n = jnp.split(super().project(x), 2)
        (z,) = activate(z, "sigmoid")
        return 1 - z, (z * n).astype(x.dtype)
