"""Generates sequences from a step function: greedily, by sampling or by beam search.

A step function is ``(state, token) -> (state, logits)`` for one example, with any pytree as its
state. Each search runs ``max_length`` steps, so its shapes and its loop are static.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base import checks
from seqkit._base.arrays import (
    PyTree,
    flatten_slots,
    is_concrete,
    select,
    varying_as,
    varying_axes,
    widen,
)
from seqkit.ragged import Ragged

TokenStep = Callable[[PyTree, Array], tuple[PyTree, Array]]


class Decoded(NamedTuple):
    """What a search found.

    Attributes:
        tokens: int32, one sequence a row, without the start token or the end token.
        scores: Each sequence's log-probability, its end token included. NaN if its logits were.
        finished: Whether each ended with the end token, as opposed to reaching ``max_length``.
    """

    tokens: Ragged
    scores: Array
    finished: Array


def greedy_decode(
    step: TokenStep, state: PyTree, start: ArrayLike, *, max_length: int, end: int | None = None
) -> Decoded:
    """Takes the likeliest token at each step.

    Args:
        step: ``(state, token) -> (state, logits)``, for one example.
        state: ``[batch, ...]``, each example's state before its first step.
        start: The first token to feed: one for all, or ``[batch]``.
        max_length: The most steps to take. The end token counts as one.
        end: The token that ends a sequence, or None for none.

    Examples:
        >>> def count(state, token):
        ...     return state, jax.nn.one_hot(token + 1, 5)
        >>> found = sk.greedy_decode(count, jnp.zeros(2), jnp.array([0, 2]), max_length=9, end=4)
        >>> [s.tolist() for s in sk.unpack(found.tokens)]
        [[1, 2, 3], [3]]
    """
    problem = _problem(step, state, start, max_length, end)
    return _decode_stepwise(problem, lambda example, t, log_probs: log_probs.argmax())


def sample_decode(
    step: TokenStep,
    state: PyTree,
    start: ArrayLike,
    *,
    key: Array,
    max_length: int,
    end: int | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
) -> Decoded:
    """Draws each token from the model. Other arguments are as in ``greedy_decode``.

    Scores are the model's own log-probabilities, before ``temperature`` and ``top_k``.

    Args:
        key: Each example's draws depend on this and on its place in the batch. Devices of a
            ``shard_map`` that share a key count places across the whole batch.
        temperature: Divides the logits. Below 1 sharpens the distribution.
        top_k: Draws only among this many likeliest tokens.
    """
    problem = _problem(step, state, start, max_length, end)
    if is_concrete(temperature) and not 0 < temperature < jnp.inf:
        raise ValueError(f"temperature is {temperature}. Pass one above 0, or use greedy_decode.")
    count = None if top_k is None else min(checks.integer("top_k", top_k), problem.vocabulary)

    sharing = tuple(axis for axis in varying_axes(problem.zero) if axis not in varying_axes(key))
    first = lax.axis_index(sharing) * len(problem.start) if sharing else 0

    def draw(example: Array, t: Array, log_probs: Array) -> Array:
        own = jax.random.fold_in(jax.random.fold_in(key, first + example), t)
        if count is None:
            return jax.random.categorical(own, log_probs / temperature)
        best, tokens = lax.top_k(log_probs, count)
        return tokens[jax.random.categorical(own, best / temperature)]

    return _decode_stepwise(problem, draw)


def beam_search(
    step: TokenStep,
    state: PyTree,
    start: ArrayLike,
    *,
    beam_size: int,
    max_length: int,
    end: int | None = None,
    length_penalty: float = 0.0,
    num_results: int = 1,
) -> Decoded:
    """Keeps the likeliest prefixes at each step. Other arguments are as in ``greedy_decode``.

    Args:
        beam_size: How many unfinished prefixes to keep. A sequence is finished if its end ranks
            among that many best continuations, and is then kept beside them.
        length_penalty: A score is the log-probability over ``steps ** length_penalty``, where the
            end token counts as a step. 0 favours short sequences, and 1 takes the mean.
        num_results: How many to return, up to ``beam_size``. Example ``i``'s ``k``-th best has the
            id ``i * num_results + k``, which is unused if fewer sequences are possible.
    """
    problem = _problem(step, state, start, max_length, end)
    size, wanted = (
        checks.integer("beam_size", beam_size),
        checks.integer("num_results", num_results),
    )
    if wanted > size:
        raise ValueError(f"num_results is {wanted}. Pass at most beam_size={size}.")
    search = jax.vmap(
        lambda state, start: _search(problem, state, start, size, wanted, length_penalty)
    )
    best = flatten_slots(search(problem.state, problem.start))
    found = best.scores != -jnp.inf
    tokens = _as_ragged(best.tokens, jnp.where(found, best.lengths, 0), found)
    return Decoded(tokens, best.scores, found & (best.lengths < problem.max_length))


class _Problem(NamedTuple):
    step: TokenStep
    """Returns log-probabilities."""
    state: PyTree
    start: Array
    max_length: int
    end: int
    """-1 for none."""
    vocabulary: int
    zero: Array
    """``[batch]`` scores, typed to suit a loop's carry under ``shard_map``."""


def _problem(
    step: TokenStep, state: PyTree, start: Any, max_length: int, end: int | None
) -> _Problem:
    start = checks.integers("start", start)
    if jax.tree.leaves(state) or start.ndim != 1:
        state, batch = checks.table("state", state, "batch")
    else:
        batch = len(start)
    if start.ndim:
        checks.shape("start", start, (batch,), "one token, or [batch]")
    start = jnp.broadcast_to(jnp.asarray(start, jnp.int32), (batch,))
    after, logits = jax.eval_shape(jax.vmap(step), state, start)
    if getattr(logits, "ndim", 0) != 2:
        raise ValueError("step must return (state, logits), with logits [vocabulary].")
    vocabulary = logits.shape[1]
    if end is not None and checks.integer("end", end, minimum=0) >= vocabulary:
        raise ValueError(f"end is {end}, but step scores {vocabulary} tokens. Pass one of them.")

    def normalised(state: PyTree, token: Array) -> tuple[PyTree, Array]:
        # A negative token would wrap round in most tables, and give plausible numbers.
        state, logits = step(state, token)
        return state, jnp.where(token < 0, jnp.nan, jax.nn.log_softmax(widen(logits)))

    zero = widen(jnp.zeros_like(logits, shape=(batch,)))
    state = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), state, after)
    length = checks.integer("max_length", max_length)
    state, start, zero = varying_as((state, start, zero), (after, logits, start))
    return _Problem(normalised, state, start, length, -1 if end is None else end, vocabulary, zero)


def _decode_stepwise(problem: _Problem, choose: Callable[[Array, Array, Array], Array]) -> Decoded:
    """Extends one sequence for each example, by ``choose(example, t, log_probs)``."""

    def one(example: Array, state: PyTree, start: Array, zero: Array) -> PyTree:
        def advance(carry: PyTree, t: Array) -> PyTree:
            state, token, score, finished = carry
            after, log_probs = problem.step(state, token)
            chosen = choose(example, t, log_probs).astype(jnp.int32)
            ends = finished | (chosen == problem.end)
            score = jnp.where(finished, score, score + log_probs[chosen])
            # A finished sequence repeats its last step, so the model never sees the end token.
            return (*select(ends, (state, token), (after, chosen)), score, ends), (chosen, ~ends)

        carry = state, start, zero, zero != 0
        (*_, score, finished), (tokens, real) = lax.scan(
            advance, carry, jnp.arange(problem.max_length)
        )
        return tokens, real.sum(), score, finished

    examples = jnp.arange(len(problem.start))
    tokens, lengths, scores, finished = jax.vmap(one)(
        examples, problem.state, problem.start, problem.zero
    )
    return Decoded(_as_ragged(tokens, lengths, jnp.ones_like(finished)), scores, finished)


class _Hypotheses(NamedTuple):
    tokens: Array
    lengths: Array
    scores: Array


def _search(
    problem: _Problem, state: PyTree, start: Array, size: int, wanted: int, penalty: float
) -> _Hypotheses:
    """Beam search for one example. A place that is not in use scores ``-inf``."""

    def merged(
        kept: _Hypotheses, tokens: Array, log_probs: Array, length: ArrayLike, steps: ArrayLike
    ) -> _Hypotheses:
        scores = log_probs / jnp.asarray(steps, log_probs.dtype) ** penalty
        new = _Hypotheses(tokens, jnp.full(size, length, jnp.int32), scores)
        both = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), kept, new)
        return jax.tree.map(lambda leaf: leaf[_best(both.scores, wanted)], both)

    def advance(carry: PyTree, t: Array) -> PyTree:
        states, last, tokens, scores, ended = carry
        states, log_probs = jax.vmap(problem.step)(states, last)
        scores = jnp.where(scores[:, None] == -jnp.inf, -jnp.inf, scores[:, None] + log_probs)
        if problem.end >= 0:
            # An end counts only if it ranks within the beam, so that a beam of one is greedy.
            ranked = jnp.zeros(scores.size, bool).at[_best(scores.ravel(), size)].set(True)
            ending = jnp.where(ranked.reshape(scores.shape), scores, -jnp.inf)[:, problem.end]
            ended = merged(ended, tokens, ending, t, t + 1)
            scores = scores.at[:, problem.end].set(-jnp.inf)
        picks = _best(scores.ravel(), size)
        parents, last = jnp.divmod(picks, problem.vocabulary)
        states, tokens = jax.tree.map(lambda leaf: leaf[parents], (states, tokens))
        return (states, last, tokens.at[:, t].set(last), scores.ravel()[picks], ended), None

    states, last = jax.tree.map(lambda leaf: lax.broadcast(leaf, (size,)), (state, start))
    tokens = jnp.zeros_like(last, shape=(size, problem.max_length))
    never = jnp.full_like(problem.zero, -jnp.inf, shape=size)
    ended = _Hypotheses(tokens[:wanted], tokens[:wanted, 0], never[:wanted])
    carry = states, last, tokens, never.at[0].set(0), ended
    (_, _, tokens, scores, ended), _ = lax.scan(
        advance, carry, jnp.arange(problem.max_length, dtype=jnp.int32)
    )
    return merged(ended, tokens, scores, problem.max_length, problem.max_length)


def _best(scores: Array, count: int) -> Array:
    """The places of the highest scores. NaN ranks first, so that it reaches the caller."""
    return lax.top_k(jnp.where(jnp.isnan(scores), jnp.inf, scores), count)[1]


def _as_ragged(tokens: Array, lengths: Array, in_use: Array) -> Ragged:
    x = Ragged.from_padded(tokens, lengths)
    return Ragged(select(x.mask, tokens), x.segment_ids, in_use)
