"""The lm recipe's stacks of residual blocks, built from the public layers."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

import seqkit as sk

_HEAD_SIZE, _WINDOW = 64, 128


def _hybrid(key: Array, width: int) -> list[sk.Layer]:
    """A recurrence, and then attention over the last words."""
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
    layers = [layer for own in jax.random.split(key, depth) for layer in LAYERS[cell](own, width)]
    gain = jnp.full(width, 0.5, jnp.float32)
    if cell != "hybrid":
        return _stack(layers, gain, dropout)
    # Small branches leave the embedding legible in the sum, so that attention can copy words. The
    # tied head would then predict its own input, were it not for the gain's alternating signs.
    return _stack(layers, gain.at[1::2].multiply(-1), dropout, scale=0.1)


def _stack(
    layers: Sequence[sk.Layer], gain: Array, dropout: float, scale: float = 1.0
) -> sk.Sequential:
    """Each layer reads the normalised sum of the input and the layers before it."""
    blocks = [
        sk.Residual([sk.RMSNorm(None), layer], scale=scale, dropout=dropout) for layer in layers
    ]
    return sk.Sequential([*blocks, sk.RMSNorm(gain)])
