"""Random keys for each step, and dropout. Neither depends on the layout."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from seqkit._base import checks, compiling
from seqkit._base.arrays import flatten, select
from seqkit.ragged import Ragged, layout, mark_broken, require_ragged
from seqkit.ragged.sharding import by_rows


@by_rows()
def step_keys(key: Array, like: Ragged) -> Ragged:
    """A random key for each step, for noise inside ``x.map`` or a cell.

    A step's key depends on ``key``, its sequence's id and its position, but not on where the
    sequence lies. Positions start from 0 in every batch, so give each batch a new ``key``.

    Args:
        key: One key. For several samples, use ``jax.vmap`` over keys.
        like: The layout to fill.

    Examples:
        >>> x = sk.pack([[1.0, 2.0], [3.0]])
        >>> noise = sk.step_keys(jax.random.key(0), x).map(jax.random.normal)
        >>> (x + 0.1 * noise).lengths.tolist()
        [2, 1]
    """
    require_ragged("like", like)
    if not (hasattr(key, "dtype") and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        if not getattr(key, "ndim", 0):
            raise TypeError(f"key is {key!r}. Pass jax.random.key(seed).")
        key = jax.random.wrap_key_data(key)
    if key.ndim:
        raise ValueError(f"key has shape {key.shape}. Pass one key, or use jax.vmap over them.")
    return like.with_values(select(like.mask, _step_keys(key, like.segment_ids)))


@compiling.jit
def _step_keys(key: Array, ids: Array) -> Array:
    def one(segment: Array, position: Array) -> Array:
        return jax.random.fold_in(jax.random.fold_in(key, segment), position)

    return jax.vmap(jax.vmap(one))(ids, layout.positions(ids))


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
        def draw(step_key: Array) -> Array:
            return jax.random.bernoulli(step_key, jnp.float32(1 - rate), leaf.shape[2:])

        kept = jax.vmap(jax.vmap(draw))(_step_keys(key, x.segment_ids))
        return jnp.where(kept, leaf / (1 - rate), 0)

    leaves, structure = flatten(select(x.mask, x.values))
    if rate > 0:
        leaves = list(map(drop, leaves, jax.random.split(key, len(leaves))))
    return x.with_values(structure.unflatten(leaves))
