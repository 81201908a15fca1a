"""The state that a generation starts from: a new one, or a copy of a session's."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from seqkit._base.arrays import PyTree, flatten, mark_invalid
from seqkit.layers.combinators import Residual, Sequential
from seqkit.layers.embedding import Positions
from seqkit.layers.generation.programs import Programs, bucket
from seqkit.layers.language import CausalLM
from seqkit.layers.protocol import Layer
from seqkit.ops.attention import KVCache, capacity_of


def new(programs: Programs, model: CausalLM, batch: int, capacity: int) -> PyTree:
    return programs.run(_zero_state, model, batch=batch, capacity=capacity)


def continued(
    programs: Programs, model: CausalLM, state: PyTree, steps: np.ndarray
) -> tuple[PyTree, int]:
    """A copy of ``state`` with room for each sequence's further ``steps``, and its capacity.

    Generation then updates the copy in place, and the caller's state stays as it was.
    """
    caches = list(filter(_is_cache, jax.tree.leaves(state, _is_cache)))
    capacity, batch = max(map(capacity_of, caches), default=0), len(steps)
    lengths = np.asarray(caches[0].length, np.int64) if caches else 0
    needed = int(np.where(steps > 0, lengths + steps, 0).max(initial=0))
    if caches and needed > capacity:
        larger = bucket(needed, batch)
        state = programs.run(_copied, model, state, batch=batch, capacity=larger)
        return state, max(map(capacity_of, filter(_is_cache, jax.tree.leaves(state, _is_cache))))
    return programs.run(_copied, model, state, batch=batch, capacity=1), capacity


def positions_left(layer: Layer, state: PyTree) -> list[np.ndarray]:
    """For each table of learned positions, how many more steps each sequence can take."""
    if isinstance(layer, Positions):
        return [layer.table.shape[0] - np.asarray(state, np.int64)]
    if type(layer) not in (Sequential, Residual):
        return []
    parts = zip(cast(Sequential, layer).layers, state, strict=True)
    return [left for part in parts for left in positions_left(*part)]


def _is_cache(node: object) -> bool:
    return isinstance(node, KVCache)


def _zero_state(model: CausalLM, *, batch: int, capacity: int) -> PyTree:
    return model.zero_state(batch, max_length=capacity)


def _copied(model: CausalLM, state: PyTree, *, batch: int, capacity: int) -> PyTree:
    """The state in the model's dtypes, with KV caches no smaller than those for ``capacity``."""

    def copy(like: PyTree, given: PyTree) -> PyTree:
        if _is_cache(like) and _is_cache(given):
            given = _grown(given, capacity_of(like))
        if flatten(like)[1] != flatten(given)[1]:
            raise ValueError(mismatch)
        return jax.tree.map(lambda a, b: jnp.array(b, a.dtype), like, given)

    like = jax.eval_shape(lambda: model.zero_state(batch, max_length=capacity))
    mismatch = (
        "state does not have the structure of this model's state. Pass what model.zero_state "
        "gives, or the .state of an earlier result."
    )
    nodes, structure = flatten(like, _is_cache)
    try:
        parts = structure.flatten_up_to(state)
    except ValueError:
        raise ValueError(mismatch) from None
    return structure.unflatten(map(copy, nodes, parts))


def _grown(cache: KVCache, capacity: int) -> KVCache:
    """A KV cache that has wrapped around has lost steps that a larger one would need."""
    if not 0 < (old := capacity_of(cache)) < capacity:  # The layer refuses a capacity of 0.
        return cache
    widths = [(0, 0), (0, 0), (0, capacity - old), (0, 0)]
    keys, values = (jnp.pad(leaf, widths) for leaf in cache[:2])
    return KVCache(keys, mark_invalid(cache.length > old, values), cache.length)
