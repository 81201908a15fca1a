"""CTC's forward-backward algorithm on an accelerator, where each kernel launch costs time.

The backward recursion is the forward recursion on reversed frames and labels, so one loop runs
both, side by side. The loop has no gather or scatter, which lets XLA fuse its steps. The derivative
is then each class's posterior probability at each frame, and needs no loop of its own.

The states are those of Graves et al.: a blank, the first label, a blank, and so on. As in
``Lattice``, they are aligned to the right, and a short transcript leaves the first ones unused.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base.arrays import select, take, varying_as
from seqkit.ops.losses.lattice import NEVER, Lattice, log_add
from seqkit.ops.segments import segment_sum
from seqkit.ragged import layout

_UNROLL = 16
_Inputs = tuple[Array, Array, Array]


def log_likelihoods(lattice: Lattice) -> Array:
    """The same results as ``lattice.scores(log_add)``."""
    frames, blank, transcripts, counts, _ = lattice
    terms = _terms(blank, frames.values, frames.segment_ids, transcripts, counts)
    return lattice.finish(segment_sum(terms, frames.segment_ids, frames.num_segments))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _terms(blank: int, log_probs: Array, ids: Array, transcripts: Array, counts: Array) -> Array:
    """``[rows, time]``: each sequence's log-likelihood at its last frame, and zero elsewhere.

    Only a sequence's sum may be differentiated, since each frame holds a part of its derivative.
    """
    emissions, skips, first = _forward_inputs(blank, log_probs, ids, transcripts, counts)
    return _at_ends(ids, _recursion(emissions, skips, first) + emissions)


@_terms.defjvp
def _terms_jvp(
    blank: int, primals: tuple[Array, Array, Array, Array], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    log_probs, ids, transcripts, _ = primals
    emissions, skips, _ = forward = _forward_inputs(blank, *primals)
    backward = (
        jnp.flip(emissions, (1, 2)),
        jnp.flip(jnp.roll(skips, -2, axis=2), (1, 2)),
        jnp.flip(jnp.where(layout.ends(ids) | (ids < 0), 0, -1), 1).astype(jnp.int32),
    )
    both = _recursion(*map(jnp.concatenate, zip(forward, backward, strict=True)))
    alpha, beta = both[: len(ids)] + emissions, jnp.flip(both[len(ids) :], (1, 2))
    # Normalising each frame, and not dividing by the likelihood, cancels the rounding errors that
    # its states share. On a long sequence those are the largest.
    posteriors = _by_class(jax.nn.softmax(alpha + beta), blank, log_probs, ids, transcripts)
    return _at_ends(ids, alpha), (posteriors * tangents[0]).sum(axis=-1)


def _forward_inputs(
    blank: int, log_probs: Array, ids: Array, transcripts: Array, counts: Array
) -> _Inputs:
    """The arguments of ``_recursion``, for the transcript that each frame belongs to."""
    states = jnp.stack([transcripts, jnp.full_like(transcripts, blank)], axis=2)
    states = states.reshape(len(transcripts), -1)[:, 1:]
    # A path may skip the blank between two labels only if they differ.
    classes, skips = take((states, states != jnp.roll(states, 2, axis=1)), ids)
    emissions = jnp.take_along_axis(log_probs, jnp.maximum(classes, 0), 2, mode="promise_in_bounds")
    first = jnp.maximum(states.shape[1] - 1 - 2 * take(counts, ids), 0)
    restarts = layout.starts(ids) | (ids < 0)
    return jnp.where(classes < 0, NEVER, emissions), skips, jnp.where(restarts, first, -1)


def _recursion(emissions: Array, skips: Array, first: Array) -> Array:
    """The log-probability of the paths that enter each state, before that frame's emission.

    Args:
        emissions: The log-probability of each state's class, ``[rows, time, states]``.
        skips: Of the same shape: whether a state can be entered from two states back.
        first: ``[rows, time]``. Where a sequence begins, its first state, and elsewhere -1.
    """
    size = emissions.shape[2]
    states = jnp.arange(size, dtype=jnp.int32)[None]

    def step(entered: Array, inputs: _Inputs) -> tuple[Array, Array]:
        emitted, skips, first = inputs
        stay = select(first < 0, entered + emitted)
        padded = jnp.pad(stay, ((0, 0), (2, 0)), constant_values=NEVER)
        move, skip = padded[:, 1 : size + 1], jnp.where(skips, padded[:, :size], NEVER)
        top = lax.stop_gradient(jnp.maximum(jnp.maximum(stay, move), skip))
        total = top + jnp.log(jnp.exp(stay - top) + jnp.exp(move - top) + jnp.exp(skip - top))
        begins = (states == first[:, None]) | (states == first[:, None] + 1)
        entered = select(first < 0, total, jnp.where(begins, 0, NEVER).astype(total.dtype))
        return entered, entered

    inputs = jnp.roll(emissions, 1, axis=1), skips, first
    inputs = jax.tree.map(lambda a: a.swapaxes(0, 1), inputs)
    initial = varying_as(jnp.zeros_like(emissions[:, 0]), inputs)
    return lax.scan(step, initial, inputs, unroll=_UNROLL)[1].swapaxes(0, 1)


def _at_ends(ids: Array, alpha: Array) -> Array:
    """A path ends in the last label, if there is one, or in the blank after it."""
    total = log_add(alpha[..., -1], alpha[..., -2]) if alpha.shape[2] > 1 else alpha[..., -1]
    return select(layout.ends(ids), total)


def _by_class(
    posteriors: Array, blank: int, log_probs: Array, ids: Array, transcripts: Array
) -> Array:
    """Adds up the posteriors of the states that share a class, into the shape of ``log_probs``.

    A scatter would need atomic additions, which are slow and not reproducible where labels repeat.
    So the labels are sorted by class, each run of one class is summed, and its sum is gathered.
    """
    count, classes = len(transcripts), log_probs.shape[2]
    places = lax.broadcasted_iota(jnp.int32, transcripts.shape, 1)
    ordered, order = lax.sort_key_val(transcripts, places)
    starts, ends = layout.starts(ordered), layout.ends(ordered)
    run_ends = (
        jnp.zeros((count, classes), jnp.int32)
        .at[jnp.arange(count)[:, None], jnp.where(ends, ordered, classes + places)]
        .set(places + 1, mode="drop", unique_indices=True)
    )

    def gather(values: Array, index: Array) -> Array:
        """Each frame's values at its sequence's indices, which count from 1. Index 0 gives 0."""
        padded = jnp.pad(values, ((0, 0), (0, 0), (1, 0)))
        return jnp.take_along_axis(padded, take(index, ids), 2, mode="promise_in_bounds")

    def add(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return left[0] | right[0], jnp.where(right[0], 0, left[1]) + right[1]

    runs = take(starts, ids), gather(posteriors, 2 * order)
    labels = gather(lax.associative_scan(add, runs, axis=2)[1], run_ends)
    is_blank = jnp.arange(classes)[None, None] == blank
    return jnp.where(is_blank, posteriors[..., ::2].sum(axis=2, keepdims=True), labels)
