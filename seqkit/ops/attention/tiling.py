"""Cuts a call's queries and keys into blocks, and finds the pairs of blocks that attend."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from seqkit._base.arrays import select, take
from seqkit.ops.attention.call import FAR, Call, visible_keys
from seqkit.ops.pairs import Pairs
from seqkit.ragged import Ragged
from seqkit.ragged.blocks import Blocks


class Tiling(NamedTuple):
    """The blocks of a call that has no KV cache.

    Attributes:
        first: ``[query blocks, size]``, the position of each query's first visible key.
        last: The same for its last one, and -1 where a block holds no query.
        pairs: For each block of queries, the blocks of keys of which it sees any.
    """

    queries: Blocks
    keys: Blocks
    first: Array
    last: Array
    pairs: Pairs


def tile(call: Call, block_size: Callable[[Ragged], int]) -> Tiling:
    assert call.keys_values is not None
    batches = call.queries, call.keys_values
    queries, keys = (Blocks.of(x, block_size(x)) for x in batches)
    first, last = (take(bound.ravel(), queries.slots) for bound in visible_keys(call))
    last = jnp.where((queries.slots < 0) | (last < first), -1, last)
    earliest = jnp.where(last < 0, FAR, first).min(axis=1) // keys.size
    counts = jnp.maximum(last.max(axis=1) // keys.size - earliest + 1, 0)
    pairs = Pairs(take(keys.first, queries.owner) + earliest, counts)
    return Tiling(queries, keys, first, last, pairs)


def maskable(call: Call) -> tuple[Array, Array]:
    """The keys and values, with each NaN or infinite value replaced by a NaN in its key.

    A weight of zero would not hide such a value from the queries that must not see it, since zero
    times NaN is NaN. The mask on the scores does hide a key.
    """
    assert call.keys_values is not None
    keys, values = call.keys_values.values
    if not call.masked:
        return keys, values
    finite = jnp.isfinite(values).all(axis=3)
    return jnp.where(finite[..., None], keys, jnp.nan), select(finite, values)
