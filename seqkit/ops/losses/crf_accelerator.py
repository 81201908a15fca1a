"""The CRF's log partition function on an accelerator, where each kernel launch costs time.

Its derivative comes from the forward-backward algorithm, which stores ``[tags]`` for each step.
Differentiating the loop would store ``[tags, tags]``. The backward pass is in smoothing form: it
carries the marginals back through ``P(tag | next tag)``, so every number in it is a probability.

With few tags, both passes are parallel scans over the steps' ``[tags, tags]`` matrices. These cost
``tags ** 3`` a step, so with many tags the passes are loops.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base.arrays import flatten_slots, select, varying_as
from seqkit._base.numerics import logsumexp
from seqkit.ops.losses.crf_forward import forward, forward_step, has_next, has_previous, normalise

# The parallel scans are used up to this many tags, which bounds their memory, and up to this
# value of rows * tags ** 3, where a step's arithmetic is estimated to cost as much as its launches.
_MOST_TAGS, _MOST_WORK = 48, 2**22
# The gradient of the transitions is summed over blocks of this many pairs of tags.
_PAIRS_IN_BLOCK = 2**27
_UNROLL = 4
_remat = functools.partial(jax.checkpoint, prevent_cse=False)


@jax.custom_jvp
def log_normalisers(ids: Array, unary: Array, transitions: Array) -> Array:
    """``[rows, time]``: terms that add up to each sequence's log partition function.

    Only that sum may be differentiated: its derivative is shared out differently among the terms.
    """
    return _forward(ids, unary, transitions)[1]


@log_normalisers.defjvp
def _log_normalisers_jvp(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    (ids, unary, transitions), (_, d_unary, d_transitions) = primals, tangents
    transitions, d_transitions = varying_as((transitions, d_transitions), (ids, unary))
    scores, normalisers = _forward(ids, unary, transitions)
    continues = has_next(ids)
    smooth = _smooth_in_parallel if _is_parallel(unary) else _smooth_in_a_loop
    # Dividing by the sum removes the rounding errors that build up along a sequence.
    marginals = _proportions(smooth(continues, scores, transitions), -1)

    @_remat
    def expected_transition(step: tuple[Array, Array]) -> Array:
        scores, next_marginals = step
        return (_given_next(scores, transitions) * next_marginals[None] * d_transitions).sum()

    steps = flatten_slots(select(continues, (scores, jnp.roll(marginals, -1, axis=1))))
    block = min(max(_PAIRS_IN_BLOCK // transitions.size, 1), ids.size)
    pairwise = lax.map(expected_transition, steps, batch_size=block).reshape(ids.shape)
    return normalisers, (marginals * d_unary).sum(axis=-1) + select(continues, pairwise)


def _is_parallel(unary: Array) -> bool:
    rows, _, tags = unary.shape
    return tags <= _MOST_TAGS and rows * tags**3 <= _MOST_WORK


def _forward(ids: Array, unary: Array, transitions: Array) -> tuple[Array, Array]:
    """The same results as ``crf_forward.forward``."""
    if not _is_parallel(unary):
        return forward(ids, unary, transitions, remat=True, unroll=_UNROLL)
    continues = has_previous(ids)
    pairs = jnp.where(continues[..., None, None], transitions[None, None], 0) + unary[:, :, None]
    last_tag, tag_before = normalise(pairs)
    spans = _Span(~continues, normalise(tag_before)[0], last_tag)
    # Every prefix holds the start of a sequence, so the rows of its matrix are all equal.
    scores = lax.associative_scan(_join_spans, spans, axis=1).last_tag[:, :, 0]
    # One ordinary step from these scores gives each normaliser as precisely as the loop does.
    previous, emissions, flags = flatten_slots((jnp.roll(scores, 1, axis=1), unary, continues))
    scores, normalisers = forward_step(previous, emissions, flags, transitions)
    return scores.reshape(unary.shape), normalisers.reshape(ids.shape)


class _Span(NamedTuple):
    """The paths through consecutive steps, by the tag ``i`` before them and their last tag ``j``.

    Up to a constant, they score ``tag_before[i] + last_tag[i, j]``. Each row is normalised
    separately, so that a tag with high scores that no path can reach costs the others no precision.
    """

    restarts: Array
    """Whether a sequence starts within the span, so that nothing before the span matters."""
    tag_before: Array
    last_tag: Array


@_remat
def _join_spans(earlier: _Span, later: _Span) -> _Span:
    tag_before, middle = select(~later.restarts, (earlier.tag_before, earlier.last_tag))
    middle, normaliser = normalise(middle + later.tag_before[..., None, :])
    last_tag = logsumexp(middle[..., None] + later.last_tag[..., None, :, :], -2)
    return _Span(earlier.restarts | later.restarts, normalise(tag_before + normaliser)[0], last_tag)


def _proportions(weights: Array, axis: int) -> Array:
    total = weights.sum(axis, keepdims=True)
    return weights / jnp.where(total == 0, 1, total)


def _given_next(scores: Array, transitions: Array) -> Array:
    """``[..., i, j]``: the probability of tag ``i`` given that ``j`` follows, or 0 if it cannot."""
    pairs = scores[..., None] + lax.expand_dims(transitions, range(scores.ndim - 1))
    largest = lax.stop_gradient(pairs).max(axis=-2, keepdims=True)
    return _proportions(jnp.exp(pairs - jnp.where(jnp.isfinite(largest), largest, 0)), -2)


def _smooth_in_a_loop(continues: Array, scores: Array, transitions: Array) -> Array:
    """The marginals. At a sequence's last step, they are the forward scores' probabilities."""

    @_remat
    def step(following: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        continues, scores = inputs
        pairs = _given_next(scores, transitions) * select(continues, following)[:, None]
        marginals = select(continues, pairs.sum(axis=-1), jnp.exp(scores))
        return marginals, marginals

    inputs, initial = (continues.T, scores.swapaxes(0, 1)), jnp.zeros_like(scores[:, 0])
    return lax.scan(step, initial, inputs, reverse=True, unroll=_UNROLL)[1].swapaxes(0, 1)


def _smooth_in_parallel(continues: Array, scores: Array, transitions: Array) -> Array:
    """The same marginals, from the product of the matrices between each step and the last."""

    @_remat
    def join(later: tuple[Array, Array], earlier: tuple[Array, Array]) -> tuple[Array, Array]:
        # A matrix that includes a sequence's end has equal columns, so any average of them will do.
        right = jnp.where(earlier[0][..., None, None], later[1], 1 / len(transitions))
        return earlier[0] & later[0], (earlier[1][..., None] * right[..., None, :, :]).sum(axis=-2)

    at_end = jnp.exp(scores)[..., None]
    steps = jnp.where(continues[..., None, None], _given_next(scores, transitions), at_end)
    return lax.associative_scan(join, (continues, steps), reverse=True, axis=1)[1][..., 0]
