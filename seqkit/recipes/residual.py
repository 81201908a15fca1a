"""The lm recipe's stacks of residual blocks, built from the public layers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import seqkit as sk

_WINDOW = 64


def _hybrid(key: Array, width: int) -> list[sk.Layer]:
    """A recurrence, attention over the last words, and an MLP."""
    keys, heads = jax.random.split(key, 3), max(width // 64, 1)
    size = min(64, width + width % 2)
    return [
        sk.Mamba2.init(keys[0], width, expand=1, state_size=32),
        sk.Attention.init(keys[1], width, heads=heads, key_heads=1, head_size=size, window=_WINDOW),
        sk.MLP.init(keys[2], width, width),
    ]


LAYERS: dict[str, Callable[[Array, int], list[sk.Layer]]] = {
    "mamba2": lambda key, width: [sk.Mamba2.init(key, width)],
    "deltanet": lambda key, width: [sk.GatedDeltaNet.init(key, width)],
    "hybrid": _hybrid,
}


def init(key: Array, cell: str, width: int, depth: int, dropout: float) -> sk.Sequential:
    layers = [layer for own in jax.random.split(key, depth) for layer in LAYERS[cell](own, width)]
    return _stack(layers, jnp.full(width, 0.5, jnp.float32), dropout)


def _stack(layers: Sequence[sk.Layer], gain: Array, dropout: float) -> sk.Sequential:
    """Each layer reads the normalised sum of the input and the layers before it."""
    blocks = [sk.Residual([sk.RMSNorm(None), layer], dropout=dropout) for layer in layers]
    return sk.Sequential([*blocks, sk.RMSNorm(gain)])


class ResidualStack:
    """What released pickles hold. One opens as the ``sk.Sequential`` that computes the same."""

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(vars(_stack(**fields)))
        self.__class__ = sk.Sequential  # type: ignore[assignment]
