"""The gated DeltaNet layer."""

from __future__ import annotations

import dataclasses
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

_LENGTH_EPSILON = 1e-6


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class GatedDeltaNet(MatrixLayer):
    """The mixer of Gated DeltaNet (Yang et al., 2025), with no norm or residual around it::

        channels, z, b, dt = split(x @ input_kernel)
        q, k, v = split(silu(causal_conv(channels)))
        log_decay = -exp(log_rate) * softplus(dt + step_bias)
        y = linear_attention(q / |q|, k / |k|, v, log_decay=log_decay, beta=max_beta * sigmoid(b))
        output = (gain * rms_norm(y) * silu(z)) @ output_kernel

    Attributes:
        input_kernel: ``[width, channels + heads * (V + 2)]``, where ``channels`` is
            ``2 * key_heads * K + heads * V``.
        conv_kernel: ``[window, channels]``.
        step_bias: ``[heads]``.
        log_rate: ``[heads]``, known elsewhere as ``A_log``.
        gain: ``[V]``, which the heads share.
        output_kernel: ``[heads * V, width]``.
        key_heads: How many ``q`` and ``k`` there are. Each serves neighbouring heads.
        max_beta: 1 as published, or 2 to let a step reflect the state, as tracking parity needs.
        epsilon: Of the norm.

    Examples:
        >>> layer = sk.GatedDeltaNet.init(jax.random.key(0), 8, heads=2)
        >>> state, y = layer.step(layer.zero_state(), jnp.ones(8))
        >>> state.memory.shape, y.shape
        ((2, 4, 4), (8,))
    """

    input_kernel: Array
    conv_kernel: Array
    step_bias: Array
    log_rate: Array
    gain: Array
    output_kernel: Array
    key_heads: int = dataclasses.field(metadata={"static": True})
    max_beta: float = dataclasses.field(default=1.0, metadata={"static": True})
    epsilon: float = dataclasses.field(default=1e-6, metadata={"static": True})

    __repr__ = layer_repr

    @classmethod
    def init(
        cls,
        key: Array,
        width: int,
        *,
        heads: int | None = None,
        key_heads: int | None = None,
        key_size: int | None = None,
        value_size: int | None = None,
        window: int = 4,
        max_beta: float = 1.0,
        dtype: DTypeLike = jnp.float32,
    ) -> GatedDeltaNet:
        """A new layer. By default it has a head for each 64 of ``width``, which they share out."""
        width = checks.integer("width", width)
        heads = max(width // 64, 1) if heads is None else checks.integer("heads", heads)
        key_heads = heads if key_heads is None else checks.integer("key_heads", key_heads)
        require_multiple("heads", heads, "key_heads", key_heads)
        key_size, value_size = (
            -(-width // heads) if size is None else checks.integer(name, size)
            for name, size in (("key_size", key_size), ("value_size", value_size))
        )
        if not 0 < max_beta <= 2:
            raise ValueError(f"max_beta is {max_beta}. Pass one above 0 and at most 2.")
        inner, window = heads * value_size, checks.integer("window", window)
        channels = 2 * key_heads * key_size + inner
        weights = init_weights(key, width, channels, inner + 2 * heads, inner, heads, window, dtype)
        gain = jnp.ones(value_size, dtype)
        return cls(**weights, gain=gain, key_heads=key_heads, max_beta=float(max_beta))  # type: ignore[arg-type]

    @property
    def memory_shape(self) -> tuple[int, int, int]:
        """``(heads, key_size, value_size)``."""
        heads, value_size = self.log_rate.shape[-1], self.gain.shape[-1]
        key_channels = self.conv_kernel.shape[-1] - heads * value_size
        return heads, key_channels // (2 * self.key_heads), value_size

    @property
    def _divide(self) -> int:
        return 2 * self.key_heads * self.memory_shape[1]

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        heads, key_size, value_size = self.memory_shape
        channels = 2 * self.key_heads * key_size + heads * value_size
        return {
            "input_kernel": (self.input_size, channels + heads * (value_size + 2)),
            "conv_kernel": (len(self.conv_kernel), channels),
            **dict.fromkeys(("step_bias", "log_rate"), (heads,)),
            "gain": (value_size,),
            "output_kernel": (heads * value_size, self.input_size),
        }

    def _heads(self, convolved: Sequence[Array], controls: Array) -> Heads:
        heads, size, value_size = self.memory_shape
        qk, v = convolved
        q, k = rms_norm(qk.reshape(2, self.key_heads, size), _LENGTH_EPSILON / size) * size**-0.5
        b, dt = controls.reshape(2, heads)
        step, rate = self._decay(dt)
        beta = self.max_beta * jax.nn.sigmoid(widen(b))
        return Heads(q * size**-0.5, k, v.reshape(heads, value_size), -rate * step, beta)

    def _output(self, y: Array, bypass: Array | None, gates: Array) -> Array:
        normed = rms_norm(y, self.epsilon) * self.gain.astype(y.dtype)[None]
        return normed.ravel() * jax.nn.silu(widen(gates))
