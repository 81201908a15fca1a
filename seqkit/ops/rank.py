"""The rank table: sequences from longest to shortest, and batches split into time steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import PyTree, flatten_slots, select, take
from seqkit.ragged import Ragged, assemble, layout, mark_broken, mark_invalid_slots, require_ragged
from seqkit.ragged.sharding import on_every_device


class RankTable(NamedTuple):
    """The sequences of a batch from longest to shortest.

    Ties keep their input order. Empty sequences follow the others, and unused ids come last.
    The sequences that are still running at any step are therefore the first few.

    Attributes:
        index: ``[num_segments]``, the id at each rank.
        lengths: ``[num_segments]``, the length at each rank.
        live: ``[time]``, how many sequences are longer than each step.
    """

    index: Array  # type: ignore[assignment]  # The name shadows tuple.index.
    lengths: Array
    live: Array

    @on_every_device
    def to_rank(self, states: PyTree) -> PyTree:
        """Puts states ``[num_segments, ...]``, or the sequences of a ``Ragged``, in rank order."""
        return _permuted(states, self.index)

    @on_every_device
    def from_rank(self, states: PyTree) -> PyTree:
        """The inverse of ``to_rank``."""
        return _permuted(states, _inverse(self.index))

    @on_every_device
    def shrink(self, states: PyTree, step: ArrayLike) -> PyTree:
        """Keeps the states, in rank order, of the sequences that are longer than ``step``.

        Shapes are static, so the other states become zeros (in a ``Ragged``, unused ids) and get
        no gradient. ``step`` may be traced.
        """
        step = checks.integers("step", step)
        checks.shape("step", step, (), "one step")
        checks.in_range("step", step, 2**31, "Pass a step of 0 or more.")
        alive = self.lengths > jnp.asarray(step, jnp.int32)

        def keep(node: Ragged | Array) -> Ragged | Array:
            if not isinstance(node, Ragged):
                return select(alive, node)
            kept = layout.slots_of(alive, node.segment_ids)
            ids = jnp.where(kept, node.segment_ids, -1)
            return assemble(select(kept, node.values), ids, node.segment_mask & alive)

        return _for_each_state(keep, states, alive.shape[0])

    @on_every_device
    def to_steps(self, x: Ragged, time: int | None = None) -> PyTree:
        """Splits the ranked batch ``x`` into time steps: Paddle's ``lod_tensor_to_array``.

        Args:
            x: The batch that was ranked, or any with the same lengths.
            time: How many steps to make, by default the width of ``x``. A longer sequence is an
                error, or under ``jit`` becomes NaN.

        Returns:
            ``[time, num_segments, ...]``. Step ``t`` has ``live[t]`` entries, then zeros.
        """
        require_ragged("x", x)
        padded, _ = x.to_padded(x.segment_ids.shape[1] if time is None else time)
        return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), self.to_rank(padded))

    @on_every_device
    def from_steps(self, steps: PyTree, like: Ragged) -> Ragged:
        """The inverse of ``to_steps``, laid out as ``like``: Paddle's ``array_to_lod_tensor``."""
        require_ragged("like", like)
        count = self.index.shape[0]
        checks.shape("like.segment_mask", like.segment_mask, (count,), "the ranked batch's")
        steps, time = checks.table("steps", steps, "time")
        checks.leading("steps", steps, (time, count), "time, num_segments")
        checks.in_range("like.lengths", like.lengths, time + 1, f"There are only {time} steps.")
        slots = like.positions * count + take(_inverse(self.index), like.segment_ids)
        values = take(flatten_slots(steps), jnp.where(like.mask, slots, -1))
        return mark_broken(
            mark_invalid_slots(like.with_values(values), like.mask & (like.positions >= time)), like
        )


@on_every_device
def rank_table(x: Ragged) -> RankTable:
    """Ranks the sequences of a batch, or of any one level of a nested batch, by length.

    Examples:
        >>> table = sk.rank_table(sk.pack([[1], [], [2, 3, 4], [5]]))
        >>> table.index.tolist(), table.lengths.tolist(), table.live.tolist()
        ([2, 0, 3, 1], [3, 1, 1, 0], [3, 1, 1])
    """
    require_ragged("x", x)
    return _rank_table(x.segment_ids, x.segment_mask)


@compiling.jit
def _rank_table(ids: Array, in_use: Array) -> RankTable:
    lengths = layout.lengths(ids, in_use.shape[0])
    index = jnp.argsort(jnp.where(in_use, -lengths, 1), stable=True).astype(jnp.int32)
    ended = jnp.zeros(ids.shape[1] + 1, jnp.int32).at[lengths].add(1)
    return RankTable(
        index, lengths[index], index.shape[0] - jnp.cumsum(ended, dtype=jnp.int32)[:-1]
    )


def _inverse(permutation: Array) -> Array:
    return jnp.argsort(permutation).astype(jnp.int32)


def _permuted(states: PyTree, index: Array) -> PyTree:
    def permute(node: Ragged | Array) -> Ragged | Array:
        if not isinstance(node, Ragged):
            return take(node, index)
        unmarked, fault = node.segment_ids & ~layout.FAULT, node.segment_ids & layout.FAULT
        ids = jnp.where(node.mask, take(_inverse(index), unmarked) | fault, -1)
        return assemble(select(node.mask, node.values), ids, take(node.segment_mask, index))

    return _for_each_state(permute, states, index.shape[0])


def _for_each_state(
    function: Callable[[Ragged | Array], Ragged | Array], states: PyTree, count: int
) -> PyTree:
    """Maps over the arrays and batches of a pytree, each of which must have ``count`` entries."""

    def checked(node: Ragged | Array) -> Ragged | Array:
        if isinstance(node, Ragged):
            require_ragged("states", node)
        node = mark_broken(node, node) if isinstance(node, Ragged) else checks.array("states", node)
        entries = node.segment_mask if isinstance(node, Ragged) else node
        checks.leading("states", entries, (count,), "num_segments")
        return function(node)

    return jax.tree.map(checked, states, is_leaf=lambda node: isinstance(node, Ragged))
