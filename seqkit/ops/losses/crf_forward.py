"""The forward algorithm of a linear-chain CRF, as a loop over time. It defines the results."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base.arrays import select
from seqkit._base.numerics import logsumexp
from seqkit.ragged import layout

Total = Callable[[Array, int], Array]
"""Combines alternatives along an axis: ``logsumexp`` for all paths, or ``max`` for Viterbi."""


def has_previous(ids: Array) -> Array:
    """``[rows, time]``: true where the slot before belongs to the same sequence."""
    return (ids >= 0) & ~layout.starts(ids)


def has_next(ids: Array) -> Array:
    """``[rows, time]``: true where the slot after belongs to the same sequence."""
    return (ids >= 0) & ~layout.ends(ids)


def normalise(scores: Array, total: Total = logsumexp) -> tuple[Array, Array]:
    """The scores minus their total over the last axis, and that total, the log normaliser."""
    normaliser = total(scores, -1)
    return scores - jnp.where(normaliser == -jnp.inf, 0, normaliser)[..., None], normaliser


def forward_step(
    previous: Array, unary: Array, continues: Array, transitions: Array, total: Total = logsumexp
) -> tuple[Array, Array]:
    """From one step's forward scores ``[batch, tags]`` to the next step's, and their normaliser."""
    arriving = total(select(continues, previous)[:, :, None] + transitions[None], 1)
    return normalise(unary + select(continues, arriving), total)


def forward(
    ids: Array,
    unary: Array,
    transitions: Array,
    total: Total = logsumexp,
    *,
    remat: bool = False,
    unroll: int = 1,
) -> tuple[Array, Array]:
    """Runs the forward algorithm along each row, restarting at each sequence.

    The scores are normalised at every step, so that long sequences lose no precision.

    Args:
        ids: Segment ids ``[rows, time]``.
        unary: The score of each tag at each step, ``[rows, time, tags]``.
        transitions: ``[tags, tags]``.
        total: How to combine alternative paths.
        remat: Whether differentiation recomputes each step's ``[tags, tags]`` scores.
        unroll: Steps in each iteration of the loop.

    Returns:
        The normalised forward scores ``[rows, time, tags]``, and the log normalisers
        ``[rows, time]``. A sequence's normalisers add up to the total over all of its paths.
    """

    def step(previous: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        scores, normaliser = forward_step(previous, *inputs, transitions, total)
        return scores, (scores, normaliser)

    body = jax.checkpoint(step, prevent_cse=False) if remat else step
    inputs = unary.swapaxes(0, 1), has_previous(ids).T
    initial = jnp.zeros_like(unary.sum(axis=1) + transitions[:1])
    scores, normalisers = lax.scan(body, initial, inputs, unroll=unroll)[1]
    return scores.swapaxes(0, 1), normalisers.T
