"""Distributions over classes, to draw the noise of a sampled loss from."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks
from seqkit._base.arrays import is_concrete
from seqkit._base.summary import layer_repr

Shape = int | Sequence[int]


class Noise(Protocol):
    """A pytree that draws class ids with replacement, and knows their probabilities."""

    @property
    def log_probs(self) -> Array:
        """``[num_classes]``, normalised."""

    def sample(self, key: Array, shape: Shape) -> Array:
        """int32 ids: ``K`` for noise that a batch shares, ``(..., K)`` for noise per example."""


@dataclasses.dataclass(frozen=True)
class UniformNoise:
    """Every class is equally likely.

    Examples:
        >>> sk.UniformNoise(10).sample(jax.random.key(0), (2, 3)).shape
        (2, 3)
    """

    num_classes: int = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        checks.integer("num_classes", self.num_classes)

    @property
    def log_probs(self) -> Array:
        return jnp.full(self.num_classes, -math.log(self.num_classes), float)

    def sample(self, key: Array, shape: Shape) -> Array:
        return jax.random.randint(key, _as_tuple(shape), 0, self.num_classes, jnp.int32)


@dataclasses.dataclass(frozen=True)
class LogUniformNoise:
    """Zipf's law: class ``c`` has probability ``log((c + 2) / (c + 1)) / log(num_classes + 1)``.

    It assumes that ids are sorted by frequency, with 0 the most frequent.

    Examples:
        >>> np.exp(sk.LogUniformNoise(3).log_probs).round(2).tolist()  # doctest: +NUMBER
        [0.5, 0.29, 0.21]
    """

    num_classes: int = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        checks.integer("num_classes", self.num_classes)

    @property
    def log_probs(self) -> Array:
        ranks = jnp.arange(1, self.num_classes + 1, dtype=float)
        return jnp.log(jnp.log1p(1 / ranks) / math.log1p(self.num_classes))

    def sample(self, key: Array, shape: Shape) -> Array:
        # float32 cannot tell the rarest of millions of classes apart. So inverse transform
        # sampling picks a class, and a second draw picks uniformly among its neighbours, in a
        # range so narrow that their probabilities differ by less than one part in 4096.
        coarse, fine = jax.random.split(key)
        uniform = jax.random.uniform(coarse, _as_tuple(shape))
        rank = jnp.exp(uniform * math.log1p(self.num_classes)).astype(jnp.int32)
        rank = jnp.clip(rank, 1, self.num_classes)
        window = 1 << jnp.maximum(19 - jax.lax.clz(rank), 0)
        low = rank & -window
        high = jnp.minimum(low + window, self.num_classes + 1)
        return jax.random.randint(fine, rank.shape, low, high, jnp.int32) - 1


def _register(kind: type[UniformNoise | LogUniformNoise]) -> None:
    """Avoids ``register_dataclass``, with which ``jit`` may mistake one class for the other."""
    jax.tree_util.register_pytree_node(
        kind, lambda noise: ((), (noise.num_classes,)), lambda static, _: kind(*static)
    )


_register(UniformNoise)
_register(LogUniformNoise)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class UnigramNoise:
    """Classes in proportion to a power of their counts, drawn in constant time.

    Make one with ``from_counts``. A draw picks a column uniformly, and keeps it with probability
    ``keep[column]`` or else takes ``alias[column]``: Walker's alias method.

    Examples:
        >>> noise = sk.UnigramNoise.from_counts([0, 9, 1], power=0.5)
        >>> np.exp(noise.log_probs).round(2).tolist()
        [0.0, 0.75, 0.25]
    """

    log_probs: Array
    keep: Array
    alias: Array

    __repr__ = layer_repr

    @classmethod
    def from_counts(
        cls, counts: ArrayLike | Sequence[float], *, power: float = 1.0
    ) -> UnigramNoise:
        """Builds the table on the host. A class with a count of zero is never drawn.

        Args:
            counts: ``[num_classes]``, counts or probabilities.
            power: Below 1 it flattens the distribution. word2vec uses 0.75.
        """
        if not is_concrete(counts):
            raise TypeError("counts is traced. Build the noise outside jit, and pass it in.")
        counts = np.asarray(counts, np.float64)
        if counts.ndim != 1:
            raise ValueError(f"counts has shape {counts.shape}. Pass [num_classes].")
        bad = ~np.isfinite(counts) | (counts < 0)
        checks.refuse("counts", counts, bad, "Pass finite counts of 0 or more.")
        if not counts.any():
            raise ValueError("counts has no entry above 0. Count at least one class.")
        if not math.isfinite(power):
            raise ValueError(f"power is {power}. Pass a finite number, such as 1 or 0.75.")
        logs = np.full(len(counts), -np.inf)
        logs[counts > 0] = power * np.log(counts[counts > 0])
        logs -= logs.max()
        logs -= np.log(np.exp(logs).sum())
        keep, alias = _alias_table(np.exp(logs))
        return cls(
            jnp.asarray(logs, float), jnp.asarray(keep, float), jnp.asarray(alias, jnp.int32)
        )

    @property
    def num_classes(self) -> int:
        return len(self.alias)

    def sample(self, key: Array, shape: Shape) -> Array:
        first, second = jax.random.split(key)
        column = UniformNoise(self.num_classes).sample(first, shape)
        kept = jax.random.uniform(second, column.shape, self.keep.dtype) < self.keep[column]
        return jnp.where(kept, column, self.alias[column])


def _alias_table(probs: np.ndarray) -> tuple[list[float], list[int]]:
    """Vose's construction: each underfull column is filled up from an overfull one."""
    keep = (probs * len(probs)).tolist()
    # Rounding can leave a column without a partner, so the default alias must be a possible class.
    alias = [int(probs.argmax())] * len(keep)
    short = [i for i, share in enumerate(keep) if share < 1]
    spare = [i for i, share in enumerate(keep) if share >= 1]
    while short and spare:
        taker, giver = short.pop(), spare[-1]
        alias[taker] = giver
        keep[giver] -= 1 - keep[taker]
        if keep[giver] < 1:
            short.append(spare.pop())
    return keep, alias


def _as_tuple(shape: Shape) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Sequence) else [shape]
    return tuple(checks.integer("shape", size, minimum=0) for size in sizes)
