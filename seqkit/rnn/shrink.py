"""Leaves out of each block the rows that hold only padding there."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._arrays import PyTree, put
from seqkit.ops.rank import rank_table
from seqkit.ragged import Ragged
from seqkit.rnn.schedule import Slots

Block: TypeAlias = Callable[[PyTree, Slots], tuple[PyTree, PyTree]]

_HALVINGS = 4
_FEWEST_ROWS = 4  # Fewer are hardly faster, and each size takes time to compile.


def skipping_idle_rows(advance: Block, no_outputs: PyTree) -> Block:
    """Wraps a block so that it runs on the top of its own rank table.

    Shapes are static, so the block is compiled for all rows, half of them, a quarter and so on,
    and the number of live rows picks among those. ``no_outputs`` is a block's outputs as zeros.
    """

    def on_rows(count: int, order: Array, carry: PyTree, slots: Slots) -> tuple[PyTree, PyTree]:
        if count == 0:
            return carry, no_outputs
        (state, finals), chosen = carry, order[:count]
        fewer = jax.tree.map(lambda leaf: leaf[chosen], state)
        slots = jax.tree.map(lambda leaf: leaf.at[:, chosen].get(unique_indices=True), slots)
        (fewer, finals), outputs = advance((fewer, finals), slots)
        outputs = jax.tree.map(
            lambda whole, part: whole.at[:, chosen].set(part, unique_indices=True),
            no_outputs,
            outputs,
        )
        return (put(state, chosen, fewer), finals), outputs

    def block(carry: PyTree, slots: Slots) -> tuple[PyTree, PyTree]:
        rows = slots.padding.shape[1]
        halved = (-(-rows // 2**k) for k in range(_HALVINGS + 1))
        counts = sorted({0, *(max(count, min(rows, _FEWEST_ROWS)) for count in halved)})
        steps = (~slots.padding).sum(axis=0, dtype=jnp.int32)
        table = rank_table(Ragged.from_padded(slots.padding.T, steps))
        branch = (jnp.array(counts, jnp.int32) < table.live[0]).sum()
        branches = [functools.partial(on_rows, count) for count in counts]
        return lax.switch(branch, branches, table.index, carry, slots)

    return block
