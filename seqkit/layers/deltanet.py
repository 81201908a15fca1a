"""The gated DeltaNet layer."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks
from seqkit._base.arrays import widen
from seqkit._base.division import Division, Sections
from seqkit._base.mapping import over_slots
from seqkit._base.numerics import rms_norm
from seqkit._base.summary import layer_repr
from seqkit.layers.dense import project, project_apart, require_multiple
from seqkit.layers.mixer import Mixer
from seqkit.layers.parallel import tensor_parallel
from seqkit.layers.state_space import (
    MatrixState,
    for_attention,
    init_weights,
    silu_conv,
    zero_matrix_state,
)
from seqkit.ops.convolution import convolve_step
from seqkit.ragged import Ragged
from seqkit.rnn.linear_attention import linear_attention, linear_attention_step

_LENGTH_EPSILON = 1e-6


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
@tensor_parallel
class GatedDeltaNet(Mixer[MatrixState]):
    """The mixer of Gated DeltaNet (Yang et al., 2025), with no norm or residual around it:

        channels, z, b, dt = split(x @ input_kernel)
        q, k, v = split(silu(causal_conv(channels)))
        log_decay = -exp(log_rate) * softplus(dt + step_bias)
        y = linear_attention(q / |q|, k / |k|, v, log_decay=log_decay, beta=max_beta * sigmoid(b))
        output = (gain * rms_norm(y) * silu(z)) @ output_kernel

    Attributes:
        input_kernel: ``[width, channels + heads * (V + 2)]``, where ``channels`` is
            ``2 * key_heads * K + heads * V``.
        conv_kernel: ``[window, channels]``.
        step_bias: ``[heads]``, known elsewhere as ``dt_bias``.
        log_rate: ``[heads]``, known elsewhere as ``A_log``.
        gain: ``[V]``, the scale of the RMS norm, which the heads share.
        output_kernel: ``[heads * V, width]``.
        key_heads: The number of query and key heads. Consecutive value heads share one, as in
            grouped-query attention.
        max_beta: 1 as published. With 2, a step's transition can have negative eigenvalues, which
            state tracking tasks such as parity need.
        epsilon: The epsilon of the RMS norm.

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
        """A new layer. The defaults are ``width // 64`` heads, each of size ``width / heads``."""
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

    def division(self) -> Division:
        """Tensor parallelism divides the heads. Devices that outnumber the key heads share them."""
        heads, key_size, value_size = self.memory_shape
        keys, values, gate = (self.key_heads, key_size), (heads, value_size), (heads, 1)
        channels = Sections(1, (keys, keys, values))
        weights: dict[str, int | Sections] = {
            "input_kernel": Sections(1, (*channels.sections, values, gate, gate), projection=True),
            "conv_kernel": channels,
            **dict.fromkeys(("step_bias", "log_rate", "output_kernel"), 0),
        }
        state = MatrixState(channels, 0)  # type: ignore[arg-type]
        return Division(weights, heads=heads, counts=("key_heads",), state=state)

    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> MatrixState:
        """Zeros ``[*batch, ...]``, for inputs of ``dtype`` (by default the weights')."""
        dtype = self.input_kernel.dtype if dtype is None else dtype
        return zero_matrix_state(batch, self.conv_kernel, self.memory_shape, dtype)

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

    def _whole(
        self, x: Ragged, state: MatrixState | None, reset: Array | None, done: Array | None
    ) -> tuple[MatrixState, Array]:
        recent, memory = state or (None, None)
        qk, v, z, gates = project_apart(self, "input", x.values, self._splits)
        recent, (qk, v) = silu_conv(x, [qk, v], self.conv_kernel, None, recent, reset, done)
        *qkv, log_decay, beta = over_slots(self._attention_inputs, qk, v, gates)
        memory, y = linear_attention(
            *for_attention(x, *qkv),
            log_decay=x.with_values(log_decay),
            beta=x.with_values(beta),
            initial_state=memory,
            scale=1,
            reset=reset,
            done=done,
        )
        return MatrixState(recent, memory), over_slots(self._output, y.values, z)

    def _once(self, state: MatrixState, x: Array) -> tuple[MatrixState, Array]:
        qkv, z, gates = jnp.split(project(self, "input", x), self._splits[1:])
        recent, qkv = convolve_step(state.recent, qkv, self.conv_kernel)
        qk, v = jnp.split(jax.nn.silu(qkv), self._splits[:1])
        memory, y = linear_attention_step(state.memory, *self._attention_inputs(qk, v, gates))
        return MatrixState(recent, memory), self._output(y, z)

    @property
    def _splits(self) -> tuple[int, int, int]:
        """Where ``v``, ``z`` and the gates ``b`` and ``dt`` begin in the input projection."""
        channels, inner = self.conv_kernel.shape[1], self.output_kernel.shape[0]
        return channels - inner, channels, channels + inner

    def _attention_inputs(self, qk: Array, v: Array, gates: Array) -> tuple[Array, ...]:
        """One step's queries, keys, values, log-decay and beta."""
        heads, size, value_size = self.memory_shape
        q, k = rms_norm(qk.reshape(2, self.key_heads, size), _LENGTH_EPSILON / size) * size**-0.5
        b, dt = widen(gates).reshape(2, heads)
        dt = jax.nn.softplus(dt + self.step_bias.astype(v.dtype))
        log_decay = -jnp.exp(self.log_rate.astype(v.dtype)) * dt
        beta = self.max_beta * jax.nn.sigmoid(b)
        return q * size**-0.5, k, v.reshape(heads, value_size), log_decay, beta

    def _output(self, y: Array, z: Array) -> Array:
        """One step's output, from the attention's result ``[heads, V]``."""
        normed = rms_norm(widen(y), self.epsilon)
        gated = (normed * self.gain.astype(normed.dtype)[None]).ravel() * jax.nn.silu(widen(z))
        return project(self, "output", gated.astype(z.dtype))
