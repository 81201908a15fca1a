"""The scan engine: an outer loop over blocks of steps, around the loop over a block's steps.

A block is the unit of everything else. Products are hoisted within it, so their results stay in
cache; it is what ``remat`` recomputes; and it is where ``shrink`` leaves rows out.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._arrays import PyTree, flatten_slots, put, select, take, widen, zeros
from seqkit.ragged import Ragged
from seqkit.rnn import tuning
from seqkit.rnn.cell import Cell
from seqkit.rnn.hoist import scan_cell
from seqkit.rnn.schedule import Slots, from_blocks, schedule, to_blocks
from seqkit.rnn.shrink import skipping_idle_rows
from seqkit.rnn.steps import Step, Steps, scan_steps


@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of ``dynamic_rnn``."""

    reverse: bool
    shrink: bool
    remat: int | None
    unroll: int | None
    with_states: bool


class _Filler(NamedTuple):
    """The state and input of one example, for a cell to work on at padding."""

    state: PyTree
    x: PyTree


def run(
    cell: Cell | Step,
    x: Ragged,
    initial: PyTree,
    reset: Array | None,
    done: Array | None,
    options: Options,
) -> tuple[PyTree, Ragged]:
    """``dynamic_rnn`` on checked arguments. ``initial`` may be None for a ``Cell``."""
    rows, time = x.segment_ids.shape
    values, ids = _oriented((x.values, x.segment_ids), options.reverse)
    size = options.remat or tuning.block_steps(rows, time, shrink=options.shrink)
    blocks = to_blocks(schedule(values, ids, reset, done), max(1, min(size, time)))
    if isinstance(cell, Cell):
        # Gradients add up over steps and blocks in the dtype that the weights have here.
        cell, filler = widen(cell), None
        blank = cell.zero_state(x.num_segments, dtype=values.dtype)
    else:
        filler = _filler(values, ids, initial)
        blank = jax.tree.map(jnp.zeros_like, initial)

    def advance(carry: PyTree, slots: Slots) -> tuple[PyTree, PyTree]:
        state, finals = carry
        steps = _steps(slots, initial, filler)
        scan: Any = scan_cell if isinstance(cell, Cell) else scan_steps
        states, ys = scan(cell, state, steps, options.unroll or 1)
        state = jax.tree.map(lambda leaf: leaf[-1], states)
        finals = put(finals, slots.store, states)
        return (state, finals), (ys, states if options.with_states else None)

    state, ys = _one_step(cell, blank, blocks, initial, filler)
    outputs = zeros(blocks.padding.shape[1:], (ys, state if options.with_states else None))
    body = skipping_idle_rows(advance, outputs) if options.shrink else advance
    if options.remat or options.shrink:
        body = jax.checkpoint(body, prevent_cse=False)
    carry = zeros((rows,), state), zeros((x.num_segments,), state)
    (_, finals), outputs = lax.scan(body, carry, blocks)

    ys, states = _oriented(from_blocks(outputs, time), options.reverse)
    ys, states = select(x.mask, ys), select(x.mask if done is None else x.mask & ~done, states)
    if initial is not None:
        finals = select(x.lengths > 0, finals, initial)
    return finals, x.with_values((ys, states) if options.with_states else ys)


def _oriented(tree: PyTree, reverse: bool) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.flip(leaf, 1), tree) if reverse else tree


def _filler(values: PyTree, ids: Array, initial: PyTree) -> _Filler:
    """A copy of the batch's first real step, or ones if it has none.

    Zeros are not safe for every function: with ``w * log(x)``, the zero cotangent at padding
    meets an infinity, and the gradient of ``w`` is NaN. A real step is as safe as the batch.
    """
    ids = jnp.append(ids, jnp.zeros(1, ids.dtype))
    slot = jnp.argmax(ids >= 0)
    step = _Filler(take(initial, ids[slot]), take(flatten_slots(values), slot))

    def or_ones(leaf: Array) -> Array:
        floating = jnp.issubdtype(leaf.dtype, jnp.inexact)
        return jnp.where(slot < len(ids) - 1, lax.stop_gradient(leaf), 1) if floating else leaf

    return jax.tree.map(or_ones, step)


def _steps(slots: Slots, initial: PyTree, filler: _Filler | None) -> Steps:
    start = take(initial, slots.load)
    if filler is None:
        return Steps(select(~slots.padding, slots.x), slots.fresh, start)
    spread = jax.tree.map(lambda leaf: lax.broadcast(leaf, slots.padding.shape), filler)
    start, x = select(~slots.padding, _Filler(start, slots.x), spread)
    return Steps(x, slots.fresh, start)


def _one_step(
    cell: Cell | Step, blank: PyTree, blocks: Slots, initial: PyTree, filler: _Filler | None
) -> tuple[PyTree, PyTree]:
    """The abstract state and output of one example's step.

    Beside shapes, these say over which ``shard_map`` axes the loop's carry varies.
    """

    def step() -> tuple[PyTree, PyTree]:
        now = _steps(jax.tree.map(lambda leaf: zeros((), leaf, 3), blocks), initial, filler)
        return cell(select(~now.fresh, zeros((), blank, 1), now.start), now.x)

    return jax.eval_shape(step)


run_compiled = functools.partial(jax.jit, static_argnames="options")(run)
