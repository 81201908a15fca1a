"""Parts that ``Mamba``, ``Mamba2`` and ``GatedDeltaNet`` share: state, convolution and init."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit._base.arrays import wide, widen
from seqkit.layers.dense import init_kernel, require_floating
from seqkit.ops.convolution import convolve
from seqkit.ragged import Ragged


class MatrixState(NamedTuple):
    """The state of a ``Mamba``, a ``Mamba2`` or a ``GatedDeltaNet``.

    Attributes:
        recent: ``[..., window - 1, channels]``, the convolution state: its last inputs.
        memory: The recurrent state, in float32 or wider. It is ``[..., heads, K, V]`` as in
            ``linear_attention``, or ``[..., state_size, inner]`` for a ``Mamba``.
    """

    recent: Array
    memory: Array


def zero_matrix_state(
    batch: Sequence[int], conv_kernel: Array, memory_shape: Sequence[int], dtype: DTypeLike
) -> MatrixState:
    window, channels = conv_kernel.shape
    recent = jnp.zeros((*batch, window - 1, channels), dtype)
    return MatrixState(recent, jnp.zeros((*batch, *memory_shape), wide(dtype)))


def silu_conv(
    x: Ragged,
    parts: Sequence[Array],
    kernel: Array,
    bias: Array | None,
    recent: Array | None,
    reset: Array | None,
    done: Array | None,
) -> tuple[Array, list[Array]]:
    """``silu(causal_conv(channels) + bias)``, for channels that are given as consecutive ``parts``.

    Convolving each part separately saves a concatenation and a split, in both passes.

    Returns:
        The convolution's final states, and each part's outputs in float32 or wider.
    """
    dtype, states, outputs = parts[0].dtype, [], []
    bias = jnp.zeros(kernel.shape[1], wide(dtype)) if bias is None else bias.astype(wide(dtype))
    for part, end in zip(parts, itertools.accumulate(p.shape[-1] for p in parts), strict=True):
        channels = slice(end - part.shape[-1], end)
        initial = None if recent is None else widen(recent[..., channels])
        inputs = x.with_values(widen(part))
        state, y = convolve(inputs, kernel[:, channels], initial, reset, done, bias[channels])
        states.append(state)
        outputs.append(y)
    return jnp.concatenate(states, axis=-1).astype(dtype), outputs


def for_attention(x: Ragged, *arrays: Array) -> list[Ragged]:
    """Queries, keys and values as batches in the dtype of ``x``, unless that is float16.

    The attention's result may overflow float16 until the norm after it, so there they stay wide.
    """
    dtype = x.values.dtype
    return [x.with_values(a if dtype == jnp.float16 else a.astype(dtype)) for a in arrays]


def init_weights(
    key: Array,
    width: int,
    channels: int,
    gates: int,
    inner: int,
    heads: int,
    window: int,
    dtype: DTypeLike,
) -> dict[str, Array]:
    """Mamba-2's initialisation: time steps from 0.001 to 0.1, and decay rates from 1 to 16."""
    require_floating(dtype)
    keys = jax.random.split(key, 5)

    def uniform(key: Array, shape: tuple[int, ...], low: float, high: float) -> Array:
        return jax.random.uniform(key, shape, wide(dtype), low, high)

    step = jnp.exp(uniform(keys[3], (heads,), math.log(1e-3), math.log(0.1)))
    weights = {
        "input_kernel": init_kernel(keys[0], width, channels + gates, dtype),
        "conv_kernel": init_kernel(keys[1], window, channels, dtype),
        "output_kernel": init_kernel(keys[2], inner, width, dtype),
        "step_bias": jnp.log(jnp.expm1(step)),
        "log_rate": jnp.log(uniform(keys[4], (heads,), 1, 16)),
    }
    return {name: weight.astype(dtype) for name, weight in weights.items()}
