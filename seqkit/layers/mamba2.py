"""The Mamba-2 layer."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks
from seqkit._base.arrays import widen
from seqkit._base.numerics import rms_norm
from seqkit._base.summary import layer_repr
from seqkit.layers.dense import require_multiple
from seqkit.layers.matrix import Heads, MatrixLayer, init_weights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Mamba2(MatrixLayer):
    """The mixer of Mamba-2 (Dao and Gu, 2024), without the norm and the residual around it::

        channels, z, dt = split(x @ input_kernel)
        v, k, q = split(silu(causal_conv(channels) + conv_bias))    # the paper's x, B and C
        dt = softplus(dt + step_bias)
        y = linear_attention(q, k, dt * v, log_decay=-exp(log_rate) * dt, scale=1) + skip * v
        output = (gain * rms_norm(y * silu(z))) @ output_kernel

    Attributes:
        input_kernel: ``[width, channels + inner + heads]``, where ``channels`` is
            ``inner + 2 * groups * state_size``, and ``inner`` is ``heads * head_size``.
        conv_kernel: ``[window, channels]``.
        conv_bias: ``[channels]``, or None.
        step_bias: ``[heads]``.
        log_rate: ``[heads]``, the paper's ``A_log``.
        skip: ``[heads]``, the paper's ``D``.
        gain: ``[inner]``.
        output_kernel: ``[inner, width]``.
        input_bias: For ``input_kernel``, or None.
        output_bias: For ``output_kernel``, or None.
        groups: Neighbouring heads of a group share ``q`` and ``k``, and are normalised together.
        epsilon: Of that norm.
        step_limits: ``dt`` is clipped to these.

    Examples:
        >>> layer = sk.Mamba2.init(jax.random.key(0), 8, head_size=4, state_size=3)
        >>> state, y = layer(sk.pack([np.ones((5, 8)), np.ones((2, 8))]))
        >>> state.memory.shape, y.values.shape
        ((2, 4, 3, 4), (2, 5, 8))
    """

    input_kernel: Array
    conv_kernel: Array
    conv_bias: Array | None
    step_bias: Array
    log_rate: Array
    skip: Array
    gain: Array
    output_kernel: Array
    input_bias: Array | None = None
    output_bias: Array | None = None
    groups: int = dataclasses.field(default=1, metadata={"static": True})
    epsilon: float = dataclasses.field(default=1e-5, metadata={"static": True})
    step_limits: tuple[float, float] = dataclasses.field(
        default=(0.0, math.inf), metadata={"static": True}
    )

    __repr__ = layer_repr

    @classmethod
    def init(
        cls,
        key: Array,
        width: int,
        *,
        state_size: int = 64,
        head_size: int | None = None,
        expand: int = 2,
        groups: int = 1,
        window: int = 4,
        dtype: DTypeLike = jnp.float32,
    ) -> Mamba2:
        """A new layer, with ``expand * width`` inner units in heads of ``head_size``.

        By default that is 64, or the largest power of two that divides them.
        """
        inner = checks.integer("expand", expand) * checks.integer("width", width)
        head_size = math.gcd(inner, 64) if head_size is None else head_size
        require_multiple(
            "expand * width", inner, "head_size", checks.integer("head_size", head_size)
        )
        heads = inner // head_size
        require_multiple("The number of heads", heads, "groups", checks.integer("groups", groups))
        channels = inner + 2 * groups * checks.integer("state_size", state_size)
        window = checks.integer("window", window)
        weights = init_weights(key, width, channels, inner + heads, inner, heads, window, dtype)
        more = {"conv_bias": jnp.zeros(channels, dtype), "skip": jnp.ones(heads, dtype)}
        return cls(**weights, **more, gain=jnp.ones(inner, dtype), groups=groups)  # type: ignore[arg-type]

    @property
    def memory_shape(self) -> tuple[int, int, int]:
        """``(heads, state_size, head_size)``."""
        heads, inner = self.skip.shape[-1], self.gain.shape[-1]
        return heads, (self.conv_kernel.shape[-1] - inner) // (2 * self.groups), inner // heads

    @property
    def _divide(self) -> int:
        return len(self.gain)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        heads, state_size, head_size = self.memory_shape
        inner, width = heads * head_size, self.input_size
        channels = inner + 2 * self.groups * state_size
        return {
            "input_kernel": (width, channels + inner + heads),
            "input_bias": (channels + inner + heads,),
            "conv_kernel": (len(self.conv_kernel), channels),
            "conv_bias": (channels,),
            **dict.fromkeys(("step_bias", "log_rate", "skip"), (heads,)),
            "gain": (inner,),
            "output_kernel": (inner, width),
            "output_bias": (width,),
        }

    def _heads(self, convolved: Sequence[Array], controls: Array) -> Heads:
        v, kq = convolved
        v, (k, q) = v.reshape(len(self.skip), -1), kq.reshape(2, self.groups, -1)
        step, rate = self._decay(controls)
        step = step.clip(*self.step_limits)
        return Heads(q, k, step[:, None] * v, -rate * step, bypass=v)

    def _output(self, y: Array, bypass: Array | None, gates: Array) -> Array:
        assert bypass is not None
        y += self.skip.astype(y.dtype)[:, None] * bypass
        gated = y.ravel() * jax.nn.silu(widen(gates))
        # With an axis of 1, XLA's sum for the gain's gradient can take a third of a CPU's step.
        normed = rms_norm(
            gated.reshape(self.groups, -1) if self.groups > 1 else gated, self.epsilon
        )
        return (self.gain.astype(y.dtype).reshape(normed.shape) * normed).ravel()
