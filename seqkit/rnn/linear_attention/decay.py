"""What decay does within a chunk, without overflow or cancellation, however strong it is.

Arrays are ``[..., steps, features]``.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from seqkit._base.arrays import wide

FLOOR = -1000.0
"""A log-decay whose ``exp`` is zero even in float64."""


class Decayed(NamedTuple):
    """A chunk's readers and keys, with its decay applied.

    Attributes:
        scores: For each reader, ``[steps, steps]``: what step ``i`` sees of key ``j <= i``.
        readers: Each decayed from the chunk's start, to read the state that entered it.
        keys: Decayed to the chunk's end, to write the state that leaves it.
        total: ``[1 or features, 1]``, the decay over the whole chunk.
    """

    scores: list[Array]
    readers: list[Array]
    keys: Array
    total: Array


def product(spec: str, a: Array, b: Array, dtype: np.dtype) -> Array:
    """An einsum over the last two axes, with factors in ``dtype`` and sums in float32 or wider."""
    spec = "..." + spec.replace(",", ",...").replace("->", "->...")
    return jnp.einsum(spec, a.astype(dtype), b.astype(dtype), preferred_element_type=wide(dtype))


def exactly(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


def causally(times: Callable[[Array, Array], Array], lower: Array, rows: Array) -> Array:
    """``lower @ rows``, in which the zeros above the diagonal keep out a NaN or an infinity too."""
    finite, step = jnp.isfinite(rows), lax.broadcasted_iota(jnp.int32, rows.shape, rows.ndim - 2)
    first = jnp.where(finite, rows.shape[-2], step).min(axis=-2, keepdims=True)
    lost = jnp.where(step < first, 0, jnp.nan).astype(rows.dtype)
    return times(lower, jnp.where(finite, rows, 0)) + lost


def by_head(readers: list[Array], keys: Array, log_decay: Array | None, dtype: np.dtype) -> Decayed:
    """For one decay a step, ``[..., steps, 1]``, or for none."""
    causal = jnp.tri(keys.shape[-2], dtype=bool)
    scores = [product("ik,jk->ij", reader, keys, dtype) for reader in readers]
    if log_decay is None:
        scores = [jnp.where(causal, each, 0) for each in scores]
        return Decayed(scores, readers, keys, jnp.ones_like(keys[..., :1, :1]))
    # Each stretch of steps is summed by itself. A difference of running sums would round weak
    # decays away after a strong one, and its gradient would be the rest of large terms that cancel.
    log_decay = jnp.maximum(log_decay, FLOOR)
    after = jnp.tril(jnp.nan_to_num(log_decay, posinf=0) * jnp.ones_like(scores[0]), -1)
    sums = jnp.einsum("it,...tj->...ij", causal.astype(after.dtype), after, precision="highest")
    between, from_start = jnp.exp(sums), jnp.exp(jnp.cumsum(log_decay, axis=-2))
    return Decayed(
        [jnp.tril(each * between) for each in scores],
        [reader * from_start for reader in readers],
        keys * between[..., -1, :, None],
        from_start[..., -1:, :],
    )


def by_channel(readers: list[Array], keys: Array, log_decay: Array, dtype: np.dtype) -> Decayed:
    """For a decay of each feature, by merging neighbouring blocks of 1, 2, 4, ... steps.

    A block's readers are decayed from its start, and its keys to its end. The later block's readers
    and the earlier one's keys then meet at their boundary, in a plain product. Nothing is divided.
    """
    *batch, steps, features = keys.shape

    def paired(a: Array, size: int) -> Array:
        return a.reshape(*batch, -1, 2, size, a.shape[-1])

    scores = [(reader * keys).sum(axis=-1, keepdims=True) for reader in readers]
    readers = [reader * jnp.exp(log_decay) for reader in readers]
    for size in (2**level for level in range(steps.bit_length() - 1)):
        sums = paired(log_decay, 1)
        earlier, later = jnp.split(jnp.exp(sums), 2, axis=-3)
        one, keys = jnp.ones_like(earlier), paired(keys, size)
        for i, reader in enumerate(readers):
            reader, own = paired(reader, size), paired(scores[i], size)
            across = product("ik,jk->ij", reader[..., 1, :, :], keys[..., 0, :, :], dtype)
            top = jnp.concatenate([own[..., 0, :, :], jnp.zeros_like(across)], axis=-1)
            bottom = jnp.concatenate([across, own[..., 1, :, :]], axis=-1)
            scores[i] = jnp.concatenate([top, bottom], axis=-2).reshape(*batch, steps, 2 * size)
            readers[i] = (reader * jnp.concatenate([one, earlier], -3)).reshape(*batch, steps, -1)
        keys = (keys * jnp.concatenate([later, one], -3)).reshape(*batch, steps, features)
        log_decay = sums.sum(axis=(-3, -2))
    return Decayed(scores, readers, keys, jnp.exp(log_decay).mT)
