"""``shrink=True``: in each block, skips the rows that hold only padding."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base.arrays import PyTree, put, varying_axes, zeros
from seqkit.ops.rank import rank_table
from seqkit.ragged import Ragged
from seqkit.rnn.backends.schedule import Slots

Carry: TypeAlias = tuple[PyTree, PyTree]
"""Each row's state, and each sequence's final state."""
Block: TypeAlias = Callable[[Carry, Slots, PyTree], tuple[Carry, PyTree]]

_HALVINGS = 4
_MIN_ROWS = 4  # Fewer are hardly faster, and each size takes time to compile.


def skipping_idle_rows(advance: Block, output: PyTree) -> Block:
    """Wraps a block so that it runs only on the rows that have the most real steps in it.

    Shapes are static, so the block is compiled for all rows, half of them, a quarter and so on. It
    uses the smallest size that covers the active rows. ``output`` has the shapes of one step's
    output.
    """

    def on_rows(
        count: int, order: Array, carry: Carry, slots: Slots, xs: PyTree
    ) -> tuple[Carry, PyTree]:
        if count == len(order):
            return advance(carry, slots, xs)
        outputs = zeros(slots.at.shape, output)
        if count == 0:
            return carry, outputs
        (state, finals), chosen = carry, order[:count]
        fewer = jax.tree.map(lambda leaf: leaf.at[chosen].get(unique_indices=True), state)
        inputs = jax.tree.map(lambda leaf: leaf.at[:, chosen].get(unique_indices=True), (slots, xs))
        (fewer, finals), made = advance((fewer, finals), *inputs)
        outputs = jax.tree.map(
            lambda whole, part: whole.at[:, chosen].set(part, unique_indices=True), outputs, made
        )
        return (put(state, chosen, fewer), finals), outputs

    def block(carry: Carry, slots: Slots, xs: PyTree) -> tuple[Carry, PyTree]:
        real = slots.at.T >= 0
        rows = len(real)
        halved = (-(-rows // 2**k) for k in range(_HALVINGS + 1))
        counts = sorted({0, *(max(count, min(rows, _MIN_ROWS)) for count in halved)})
        table = rank_table(Ragged.from_padded(real, real.sum(axis=1, dtype=jnp.int32)))
        branch = (jnp.array(counts, jnp.int32) < table.live[0]).sum()
        # A branch may contain an all-reduce, which would hang unless all devices take that branch.
        branch = lax.pmax(branch, axes) if (axes := varying_axes(branch)) else branch
        branches = [functools.partial(on_rows, count) for count in counts]
        return lax.switch(branch, branches, table.index, carry, slots, xs)

    return block
