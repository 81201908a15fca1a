"""One decoding step of cross-attention, in which the beams of a search share their keys.

``vmap`` would give each beam a copy of the keys and values, since a kernel takes one set for each
sequence. So the step is a primitive, whose batching rule turns beams into more query heads of the
same sequence, as in grouped-query attention.
"""

from collections.abc import Callable

import jax
from jax import Array
from jax.interpreters import batching

from seqkit._base.arrays import flatten_slots
from seqkit._base.primitive import Axes, Leaves, Primitive
from seqkit.ops.attention.kv_cache import KVCache


class SharedKeys(Primitive):
    """Wraps ``attend(queries, cache)``, for queries ``[sequences, key_heads, group, width]``."""

    def __init__(self, attend: Callable[[Array, KVCache], Array]) -> None:
        self.attend = attend

    def __call__(self, queries: Array, cache: KVCache) -> Array:
        return self.bind_like(self.attend, queries, cache)

    def value(self, *arguments: Array | KVCache) -> Array:
        return self.attend(*arguments)  # type: ignore[arg-type]

    def batch(self, size: int, leaves: Leaves, axes: Axes) -> Array:
        again = SharedKeys(self.attend)
        if all(axis is None for axis in axes[1:]):
            queries, cache = self.arguments.unflatten(leaves)
            queries = batching.bdim_at_front(queries, axes[0], size).transpose(1, 2, 0, 3, 4)
            count, key_heads, _, group, width = queries.shape
            y = again(queries.reshape(count, key_heads, size * group, width), cache)
            return y.reshape(queries.shape).transpose(2, 0, 1, 3, 4)
        mapped = [batching.bdim_at_front(*pair, size) for pair in zip(leaves, axes, strict=True)]
        y = again(*jax.tree.map(flatten_slots, self.arguments.unflatten(mapped)))
        return y.reshape(mapped[0].shape)
