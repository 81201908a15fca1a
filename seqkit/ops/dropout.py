"""Dropout whose result does not depend on the layout."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from seqkit._base import checks, compiling
from seqkit._base.arrays import flatten, select
from seqkit.ragged import Ragged, mark_broken, require_ragged
from seqkit.ragged.sharding import by_rows


@by_rows()
def dropout(x: Ragged, rate: float, *, key: Array) -> Ragged:
    """Zeroes each number with probability ``rate``, and scales the rest by ``1 / (1 - rate)``.

    The draw depends on the key, the sequence's id and the step, but not on where the sequence
    lies, so padded and packed batches agree.

    Examples:
        >>> x = sk.pack([[1.0] * 100])
        >>> sorted(set(sk.dropout(x, 0.5, key=jax.random.key(0)).values[0].tolist()))
        [0.0, 2.0]
    """
    require_ragged("x", x)
    checks.rate("rate", rate)
    checks.floats("x.values", x.values)
    return mark_broken(x.with_values(_dropout(x, float(rate), key).values), x)


@functools.partial(compiling.jit, static_argnames="rate")
def _dropout(x: Ragged, rate: float, key: Array) -> Ragged:
    def drop(leaf: Array, key: Array) -> Array:
        def draw(segment: Array, position: Array) -> Array:
            step_key = jax.random.fold_in(jax.random.fold_in(key, segment), position)
            return jax.random.bernoulli(step_key, jnp.float32(1 - rate), leaf.shape[2:])

        kept = jax.vmap(jax.vmap(draw))(x.segment_ids, x.positions)
        return jnp.where(kept, leaf / (1 - rate), 0)

    leaves, structure = flatten(select(x.mask, x.values))
    if rate > 0:
        leaves = list(map(drop, leaves, jax.random.split(key, len(leaves))))
    return x.with_values(structure.unflatten(leaves))
