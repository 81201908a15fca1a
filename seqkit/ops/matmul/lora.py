"""A weight matrix with a low-rank update (LoRA, Hu et al., 2021), kept as separate factors."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base.summary import layer_repr


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """The update ``scale * a @ b``, with ``a`` ``[rows, rank]`` and ``b`` ``[rank, columns]``."""

    a: Array
    b: Array
    scale: float = dataclasses.field(metadata={"static": True})

    __repr__ = layer_repr


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LoRA:
    """``base + scale * a @ b``. The base is an array, or any other type of weight."""

    base: Any
    adapter: Adapter

    # NumPy then leaves ``array @ self`` to ``__rmatmul__``.
    __array_ufunc__ = None
    __repr__ = layer_repr

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    def __rmatmul__(self, x: Array) -> Array:
        """For a user's layer that writes ``x @ weight``. ``matmul`` has a faster path."""
        y = jnp.asarray(x) @ self.base
        a, b = self.adapter.a.astype(y.dtype), self.adapter.b.astype(y.dtype)
        return y + (x.astype(y.dtype) @ a * self.adapter.scale) @ b
