"""Builds the lm recipe's stacks of residual blocks from the public layers."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

import seqkit as sk

_HEAD_SIZE, _WINDOW = 64, 128


def _hybrid(key: Array, width: int) -> list[sk.Layer]:
    """Mamba-2, followed by sliding window attention."""
    first, second = jax.random.split(key)
    heads, size = max(width // _HEAD_SIZE, 1), min(_HEAD_SIZE, width + width % 2)
    return [
        sk.Mamba2.init(first, width, expand=1, state_size=32),
        sk.Attention.init(second, width, heads=heads, head_size=size, window=_WINDOW, qk_norm=True),
    ]


LAYERS: dict[str, Callable[[Array, int], list[sk.Layer]]] = {
    "mamba2": lambda key, width: [sk.Mamba2.init(key, width)],
    "deltanet": lambda key, width: [sk.GatedDeltaNet.init(key, width)],
    "hybrid": _hybrid,
}


def init(key: Array, cell: str, width: int, depth: int, dropout: float) -> sk.Sequential:
    """Builds ``depth`` repeats of the named layers as pre-norm blocks, then a final RMSNorm."""
    gain, scale = jnp.full(width, 0.5, jnp.float32), 1.0
    if cell == "hybrid":
        # Small branches let the embedding dominate the residual stream, so attention can copy
        # words. The tied head would then predict its own input: alternating signs prevent that.
        gain, scale = gain.at[1::2].multiply(-1), 0.1
    blocks = [
        sk.Residual([sk.RMSNorm(None), layer], scale=scale, dropout=dropout)
        for layer_key in jax.random.split(key, depth)
        for layer in LAYERS[cell](layer_key, width)
    ]
    return sk.Sequential([*blocks, sk.RMSNorm(gain)])
