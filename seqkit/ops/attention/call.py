"""What a back end of attention is given."""

import dataclasses
from typing import NamedTuple

import jax
from jax import Array

from seqkit.kernels.choice import Backends
from seqkit.ragged import Ragged

BACKENDS = Backends("attend", "seqkit.ops.attention")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Options:
    kernel: str
    causal: bool
    window: int | None


class Call(NamedTuple):
    """Steps are ``[heads, width]``, all of one dtype. The result is laid out like the queries.

    Attributes:
        pairs: Each step's key and value. It is None for one step of decoding: row ``i`` then holds
            sequence ``i``'s one query, which belongs to the last step of the cache.
        scale: A scalar.
        offset: ``[num_segments]``, each first query's position among its keys. None is 0.
        reach: ``[rows, time]``, how far behind each query a key may lie: to its episode's start.
        cache: The fields of a ``KVCache``, whose steps come before ``pairs``.
    """

    queries: Ragged
    pairs: Ragged | None
    scale: Array
    options: Options
    offset: Array | None = None
    reach: Array | None = None
    cache: tuple[Array, Array, Array] | None = None
