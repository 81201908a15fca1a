"""Linear attention as matrix products within chunks, and a short loop between them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from seqkit._base import hardware
from seqkit._base.arrays import (
    at_most,
    flatten_slots,
    is_symbolic,
    select,
    take,
    take_with_repeats,
    varying_as,
    wide,
)
from seqkit.ragged import Ragged
from seqkit.ragged.blocks import Blocks, block_size
from seqkit.rnn.linear_attention import decay
from seqkit.rnn.linear_attention.call import Call, Result
from seqkit.rnn.linear_attention.decay import causally, exactly, product

_CHUNK = 64
_States = tuple[Array, Array, Array | None]


class _Update(NamedTuple):
    """What a chunk does to the state. Without the delta rule, it adds ``values`` as they are."""

    fresh: Array
    start: Array | None
    total: Array
    inherited: Array | None
    """What the chunk hands on of ``reset_to``."""
    values: Array
    keys: Array | None = None
    read_keys: Array | None = None
    """The keys, decayed from the chunk's start, with which the delta rule reads the state."""
    ut_transform: Array | None = None
    """Turns the errors of the state that enters into what each step writes."""


def run(call: Call) -> Result:
    """For a call with a key for each head, and any cuts as ``[rows, time, heads, 1]``."""
    x, initial, reset_to, options = call
    reverse, dtype = options.reverse, options.dtype
    by_channel = x.values.log_decay is not None and x.values.log_decay.shape[-1] > 1
    # A CPU does better with half the size if a chunk has more work, or many are only part full.
    many = not at_most(4 * _CHUNK * x.num_segments - x.segment_ids.size, 0)
    halved = hardware.on_cpu() and (by_channel or x.values.beta is not None or many)
    blocks = Blocks.of(x, block_size(x, _CHUNK // 2 if halved else _CHUNK), reverse=reverse)
    q, k, v, log_decay, beta, cut = blocks.gather(x.values)

    readers = [q] if beta is None else [q, k]
    within = (decay.by_channel if by_channel else decay.by_head)(readers, k, log_decay, dtype)
    scores, readers, keys, total = within if cut is None else _within_episodes(within, cut)

    fresh = (blocks.positions[:, 0] == 0) | (blocks.owner < 0)
    start = take(initial, jnp.where(fresh, blocks.owner, -1), distinct=True)
    if reset_to is not None and cut is not None:
        # What is left of it at each step after a cut is read, and handed on, as the state is.
        restart = take_with_repeats(reset_to, blocks.owner)
        share = _since_cut(jnp.zeros_like(q[..., :1]) if log_decay is None else log_decay, cut)
        inherited = share[..., -1:, :].mT * restart
        v = v if beta is None else v - product("ik,kv->iv", k * share, restart, dtype)
    else:
        inherited = None
    if beta is None:
        updates = _Update(fresh, start, total, inherited, product("ik,iv->kv", keys, v, dtype))
    else:
        ut_transform = jnp.tril(_inverse(beta * scores[1]) * beta.mT)
        updates = _Update(fresh, start, total, inherited, v, keys, readers[1], ut_transform)
    before, after, written = _carry(updates, blocks, x, dtype)
    y = product("ik,kv->iv", readers[0], before, dtype)
    if written is None:
        y += causally(functools.partial(product, "ij,jv->iv", dtype=dtype), scores[0], v)
    else:
        y += causally(exactly, scores[0], written)
    if inherited is not None:
        y += product("ik,kv->iv", q * share, restart, dtype)

    last = blocks.first + (blocks.lengths - 1) // blocks.size
    finals = take(after, jnp.where(blocks.lengths > 0, last, -1), distinct=True)
    return select(blocks.lengths > 0, finals, initial), blocks.scatter(y)


def _within_episodes(within: decay.Decayed, cut: Array) -> decay.Decayed:
    """Lets nothing pass a cut."""
    episode = jnp.cumsum(cut, axis=-2, dtype=jnp.int32)
    last = episode[..., -1:, :]
    return decay.Decayed(
        [jnp.where(episode == episode.mT, each, 0) for each in within.scores],
        [jnp.where(episode == 0, each, 0) for each in within.readers],
        jnp.where(episode == last, within.keys, 0),
        jnp.where(last == 0, within.total, 0),
    )


def _since_cut(log_decay: Array, cut: Array) -> Array:
    """The decay from each step's latest cut in its chunk up to it, or 0 if there is no such cut."""
    episode = jnp.cumsum(cut, axis=-2, dtype=jnp.int32)
    within = (episode == episode.mT) & jnp.tri(cut.shape[-2], dtype=bool)[None, None]
    sums = exactly(within.astype(log_decay.dtype), log_decay)
    return jnp.where(episode > 0, jnp.exp(sums), 0)


@jax.custom_jvp
def _inverse(lower: Array) -> Array:
    """The inverse of the identity plus what lies below the diagonal, by halves.

    On a CPU, LAPACK's solves are slower, and two of them at once can hang XLA's threads.
    """
    half = lower.shape[-1] // 2
    if not half:
        return jnp.ones_like(lower)
    first, second = _inverse.fun(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    across = -causally(_times, second, _times(lower[..., half:, :half], first))
    return jnp.block([[first, jnp.zeros_like(first)], [across, second]])


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -inverse @ jnp.tril(tangents[0], -1) @ inverse


def _times(a: Array, b: Array) -> Array:
    if a.shape[-1] <= 4:  # Too small to be worth a call to a matrix product.
        return functools.reduce(
            jnp.add, (a[..., j, None] * b[..., j, None, :] for j in range(a.shape[-1]))
        )
    return exactly(a, b)


def _carry(updates: _Update, blocks: Blocks, x: Ragged, dtype: np.dtype) -> _States:
    """The state before and after each chunk, and what the delta rule writes in place of values."""

    def advance(state: Array, update: _Update) -> tuple[Array, _States]:
        fresh, start, total, inherited, gain, keys, read_keys, ut_transform = update
        before, written = select(~fresh, state, start), None
        if keys is not None and read_keys is not None and ut_transform is not None:
            errors = gain - product("ik,kv->iv", read_keys, before, dtype)
            # Keys that repeat make these large, with signs that alternate, so none is rounded.
            written = causally(exactly, ut_transform, errors)
            gain = exactly(keys.mT.astype(written.dtype), written)
        after = total * before + (gain if inherited is None else gain + inherited)
        return after, (before, after, written)

    heads, width = x.values.keys.shape[2:]
    state = jnp.zeros((heads, width, x.values.values.shape[-1]), wide(dtype))
    state, updates = varying_as((state, updates), updates)
    rows, time = x.segment_ids.shape
    if hardware.on_cpu() or rows == 0 or is_symbolic(rows, time, x.num_segments):
        return lax.scan(advance, state, updates)[1]
    # An accelerator takes a chunk from each of several lanes at once. A sequence goes to the lane
    # in whose share of the chunks it starts, and may overhang that by the length of a row.
    each = jnp.arange(blocks.owner.shape[0], dtype=jnp.int32)
    share, first = -(-each.size // rows), take(blocks.first, blocks.owner)
    turn, lane = jnp.indices((share + -(-time // blocks.size), rows), jnp.int32)
    chunk = lane * share + turn
    mine = take(jnp.where(blocks.owner < 0, 0, first // share + 1), chunk) == lane + 1
    lanes = take(updates, jnp.where(mine, chunk, -1), distinct=True)
    lanes = lanes._replace(fresh=lanes.fresh | ~mine)
    results = lax.scan(jax.vmap(advance), lax.broadcast(state, (rows,)), lanes)[1]
    place = (each - first // share * share) * rows + first // share
    return take(flatten_slots(results), jnp.where(blocks.owner < 0, -1, place), distinct=True)
