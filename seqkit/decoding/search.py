"""The loops behind decoding: one sequence for each example, or a beam of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base import checks
from seqkit._base.arrays import (
    PyTree,
    select,
    varying_as,
    widen,
)
from seqkit._base.loops import until

TokenStep = Callable[[PyTree, Array], tuple[PyTree, Array]]


class Problem(NamedTuple):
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
    with_state: bool

    def resume(self, state: PyTree, token: Array) -> tuple[PyTree, Array | None]:
        """What a sequence goes on from, if that was asked for."""
        return (state, token) if self.with_state else (None, None)


def checked(
    step: TokenStep, state: PyTree, start: Any, max_length: int, end: int | None, with_state: bool
) -> Problem:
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
    return Problem(
        normalised,
        state,
        start,
        length,
        -1 if end is None else end,
        vocabulary,
        zero,
        bool(with_state),
    )


class Hypotheses(NamedTuple):
    tokens: Array
    lengths: Array
    scores: Array
    resume: tuple[PyTree, Array | None]


def stepwise(
    problem: Problem, choose: Callable[[Array, Array, Array], Array]
) -> tuple[Hypotheses, Array]:
    """Extends one sequence for each example, by ``choose(example, t, log_probs)``.

    Also returns which have ended.
    """

    def extend(example: Array, carry: PyTree, t: Array) -> PyTree:
        state, token, found, finished = carry
        after, log_probs = problem.step(state, token)
        chosen = choose(example, t, log_probs).astype(jnp.int32)
        ends = finished | (chosen == problem.end)
        found = Hypotheses(
            found.tokens,
            found.lengths + (~ends).astype(jnp.int32),
            jnp.where(finished, found.scores, found.scores + log_probs[chosen]),
            select(finished, found.resume, problem.resume(after, chosen)),
        )
        # A finished sequence repeats its last step, so the model never sees the end token.
        return (*select(ends, (state, token), (after, chosen)), found, ends), chosen

    def advance(carry: PyTree, t: Array) -> PyTree:
        examples = jnp.arange(problem.start.shape[0])
        (state, token, found, ends), chosen = jax.vmap(extend, (0, 0, None))(examples, carry, t)
        return state, token, found._replace(tokens=found.tokens.at[:, t].set(chosen)), ends

    state, start, zero = problem.state, problem.start, problem.zero
    tokens = jnp.zeros_like(start, shape=(start.shape[0], problem.max_length))
    found = Hypotheses(tokens, tokens[:, 0], zero, problem.resume(state, start))
    carry = state, start, found, zero != 0
    *_, found, finished = until(
        lambda carry, t: carry[-1].all(), advance, carry, problem.max_length
    )
    return found, finished


def beams(problem: Problem, size: int, wanted: int, penalty: float) -> Hypotheses:
    """Beam search, giving ``[batch, wanted]``. A place that is not in use scores ``-inf``."""
    longest = problem.max_length

    def merged(kept: Hypotheses, beams: PyTree, length: ArrayLike, steps: ArrayLike) -> Hypotheses:
        states, last, tokens, log_probs = beams
        scores = log_probs / jnp.asarray(steps, log_probs.dtype) ** penalty
        lengths = jnp.full(size, length, jnp.int32)
        new = Hypotheses(tokens, lengths, scores, problem.resume(states, last))
        both = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), kept, new)
        return jax.tree.map(lambda leaf: leaf[_best(both.scores, wanted)], both)

    def begin(state: PyTree, start: Array, zero: Array) -> PyTree:
        states, last, never = jax.tree.map(
            lambda a: lax.broadcast(a, (size,)), (state, start, zero - jnp.inf)
        )
        tokens = jnp.zeros_like(last, shape=(size, longest))
        ended = Hypotheses(tokens, tokens[:, 0], never, problem.resume(states, last))
        return (states, last, tokens, never.at[0].set(0)), jax.tree.map(lambda a: a[:wanted], ended)

    def advance(carry: PyTree, t: Array) -> PyTree:
        (states, last, tokens, scores), ended = carry
        states, log_probs = jax.vmap(problem.step)(states, last)
        scores = jnp.where(scores[:, None] == -jnp.inf, -jnp.inf, scores[:, None] + log_probs)
        if problem.end >= 0:
            # An end counts only if it ranks within the beam, so that a beam of one is greedy.
            ranked = jnp.zeros(scores.size, bool).at[_best(scores.ravel(), size)].set(True)
            ending = jnp.where(ranked.reshape(scores.shape), scores, -jnp.inf)[:, problem.end]
            ended = merged(
                ended, (states, jnp.full_like(last, problem.end), tokens, ending), t, t + 1
            )
            scores = scores.at[:, problem.end].set(-jnp.inf)
        picks = _best(scores.ravel(), size)
        parents, last = jnp.divmod(picks, problem.vocabulary)
        states, tokens = jax.tree.map(lambda leaf: leaf[parents], (states, tokens))
        return (states, last, tokens.at[:, t].set(last), scores.ravel()[picks]), ended

    def is_over(carry: PyTree, t: Array) -> Array:
        """Log-probabilities only fall, so this is the most that any prefix can still score."""
        (*_, scores), ended = carry
        steps = jnp.stack([t + 1, jnp.int32(longest)]).astype(scores.dtype)
        hope = scores.max(axis=1) / (steps**penalty).max()
        return ((hope <= ended.scores[:, -1]) | jnp.isnan(ended.scores[:, -1])).all()

    carry = jax.vmap(begin)(problem.state, problem.start, problem.zero)
    beams, ended = until(is_over, jax.vmap(advance, (0, None)), carry, longest)
    return jax.vmap(lambda ended, beams: merged(ended, beams, longest, longest))(ended, beams)


def _best(scores: Array, count: int) -> Array:
    """The places of the highest scores. NaN ranks first, so that it reaches the caller."""
    return lax.top_k(jnp.where(jnp.isnan(scores), jnp.inf, scores), count)[1]
