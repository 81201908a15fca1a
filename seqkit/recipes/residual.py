"""Mamba-2 or gated DeltaNet layers in residual blocks, called as a ``StackedRNN`` is."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import seqkit as sk
from seqkit._base.numerics import rms_norm

LayerType = type[sk.Mamba2] | type[sk.GatedDeltaNet]
LAYERS: dict[str, LayerType] = {"mamba2": sk.Mamba2, "deltanet": sk.GatedDeltaNet}
States = tuple[sk.MatrixState, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ResidualStack:
    """Each layer reads the normalised sum of the input and the layers before it."""

    layers: tuple[sk.Mamba2 | sk.GatedDeltaNet, ...]
    gain: Array
    dropout: float = dataclasses.field(metadata={"static": True})

    @classmethod
    def init(
        cls, key: Array, kind: LayerType, width: int, depth: int, dropout: float
    ) -> ResidualStack:
        layers = tuple(kind.init(own, width) for own in jax.random.split(key, depth))
        return cls(layers, jnp.full(width, 0.5, jnp.float32), dropout)

    def zero_state(self, *batch: int, dtype: DTypeLike | None = None) -> States:
        return tuple(layer.zero_state(*batch, dtype=dtype) for layer in self.layers)

    def __call__(
        self, x: sk.Ragged, *, initial_state: States | None, key: Array | None = None
    ) -> tuple[States, sk.Ragged]:
        states = []
        for i, layer in enumerate(self.layers):
            start = None if initial_state is None else initial_state[i]
            state, y = layer(x.map(_normalised), initial_state=start)
            if key is not None:
                y = sk.dropout(y, self.dropout, key=jax.random.fold_in(key, i))
            x = x.map(jnp.add, y)
            states.append(state)
        return tuple(states), x.map(self._output)

    def step(self, state: States, x: Array) -> tuple[States, Array]:
        states = []
        for layer, own in zip(self.layers, state, strict=True):
            own, y = layer.step(own, _normalised(x))
            x += y
            states.append(own)
        return tuple(states), self._output(x)

    def _output(self, x: Array) -> Array:
        return self.gain.astype(x.dtype) * _normalised(x)


def _normalised(x: Array) -> Array:
    return rms_norm(x.astype(jnp.float32), 1e-6).astype(x.dtype)
