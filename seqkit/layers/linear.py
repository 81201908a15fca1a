"""The linear layer and layer normalisation."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from seqkit._base import checks
from seqkit._base.arrays import widen
from seqkit._base.summary import layer_repr
from seqkit.layers.dense import check_weights, checked_input, init_kernel, require_floating
from seqkit.layers.stateless import Stateless
from seqkit.ops.matmul import affine


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Linear(Stateless):
    """``x @ kernel + bias`` at every step.

    Attributes:
        kernel: ``[inputs, outputs]``.
        bias: ``[outputs]``, or None.

    Examples:
        >>> sk.Linear.init(jax.random.key(0), 3, 8)
        Linear(kernel=float32[3, 8], bias=float32[8])
    """

    kernel: Array
    bias: Array | None = None

    __repr__ = layer_repr

    @classmethod
    def init(
        cls,
        key: Array,
        inputs: int,
        outputs: int,
        *,
        bias: bool = True,
        dtype: DTypeLike = jnp.float32,
    ) -> Linear:
        """A new layer, with a kernel uniform within ``inputs ** -0.5`` and a bias of zero."""
        inputs, outputs = checks.integer("inputs", inputs), checks.integer("outputs", outputs)
        kernel = init_kernel(key, inputs, outputs, dtype)
        return cls(kernel, jnp.zeros(outputs, dtype) if bias else None)

    def _checked(self, name: str, x: Array, leading: tuple[int, ...]) -> Array:
        if len(self.kernel.shape) != 2:
            raise ValueError(f"kernel has shape {self.kernel.shape}. Pass [inputs, outputs].")
        check_weights(self, {"bias": self.kernel.shape[1:]})
        return checked_input(name, x, leading, self.kernel.shape[0], self.kernel)

    def _apply(self, x: Array) -> Array:
        return affine(x, self.kernel, self.bias)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LayerNorm(Stateless):
    """Layer normalisation (Ba et al., 2016) of each step, in float32 or wider:

        y = gain * (x - mean(x)) / sqrt(variance(x) + epsilon) + bias

    Attributes:
        gain: ``[width]``.
        bias: ``[width]``, or None.
        epsilon: Above 0. It keeps the result finite for a constant input.

    Examples:
        >>> sk.LayerNorm.init(2).step((), jnp.array([7.0, 3.0]))[1].round(3).tolist()
        [1.0, -1.0]
    """

    gain: Array
    bias: Array | None = None
    _: dataclasses.KW_ONLY
    epsilon: float = dataclasses.field(default=1e-5, metadata={"static": True})

    __repr__ = layer_repr

    def __post_init__(self) -> None:
        if not self.epsilon > 0:
            raise ValueError(f"epsilon is {self.epsilon}. Pass a number above 0, such as 1e-5.")

    @classmethod
    def init(
        cls, width: int, *, bias: bool = True, epsilon: float = 1e-5, dtype: DTypeLike = jnp.float32
    ) -> LayerNorm:
        """A new norm, with a gain of 1 and a bias of 0."""
        require_floating(dtype)
        gain = jnp.ones(checks.integer("width", width), dtype)
        return cls(gain, jnp.zeros_like(gain) if bias else None, epsilon=float(epsilon))

    def _checked(self, name: str, x: Array, leading: tuple[int, ...]) -> Array:
        if self.gain.ndim != 1:
            raise ValueError(f"gain has shape {self.gain.shape}. Pass [width].")
        check_weights(self, {"bias": self.gain.shape})
        return checked_input(name, x, leading, self.gain.shape[0], self.gain)

    def _apply(self, x: Array) -> Array:
        y = widen(x)
        y -= y.mean()
        y *= lax.rsqrt(jnp.square(y).mean() + self.epsilon) * self.gain.astype(y.dtype)
        return (y if self.bias is None else y + self.bias.astype(y.dtype)).astype(x.dtype)
