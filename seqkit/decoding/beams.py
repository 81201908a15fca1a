"""Beam search, which keeps the best few prefixes for each example."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base import checks
from seqkit._base.arrays import PyTree, select
from seqkit._base.loops import until
from seqkit.decoding.problem import Fixed, Hypotheses, Problem


class _Beam(NamedTuple):
    states: PyTree
    last: Array
    tokens: Array
    scores: Array


_Carry = tuple[_Beam, Hypotheses]


def search(problem: Problem, penalty: ArrayLike, size: int, wanted: int) -> Hypotheses:
    """The best hypotheses, ``[batch, wanted]``. If there are fewer, the rest score ``-inf``."""
    longest, penalty = problem.max_length, jnp.asarray(penalty, problem.zero.dtype)

    def merged(kept: Hypotheses, beams: _Beam, length: ArrayLike, steps: ArrayLike) -> Hypotheses:
        states, last, tokens, log_probs = beams
        scores = log_probs / jnp.asarray(steps, log_probs.dtype) ** penalty
        lengths = jnp.full(size, length, jnp.int32)
        new = Hypotheses(tokens, lengths, scores, problem.resume(states, last))
        both = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), kept, new)
        return jax.tree.map(lambda leaf: leaf[top_indices(both.scores, wanted)], both)

    def begin(state: PyTree, start: Array, finished: Array, zero: Array) -> _Carry:
        states, last, impossible = jax.tree.map(
            lambda a: lax.broadcast(a, (size,)), (state, start, zero - jnp.inf)
        )
        tokens = jnp.zeros_like(last, shape=(size, longest))
        # The start is the only prefix, or the only result if the example has finished already.
        live, over = select(
            finished, (impossible, impossible.at[0].set(0)), (impossible.at[0].set(0), impossible)
        )
        ended = Hypotheses(tokens, tokens[:, 0], over, problem.resume(states, last))
        return _Beam(states, last, tokens, live), jax.tree.map(lambda a: a[:wanted], ended)

    def advance(carry: _Carry, fixed: Fixed, t: Array) -> _Carry:
        (states, last, tokens, scores), ended = carry
        states, log_probs = jax.vmap(problem.log_probs, (0, 0, None))(states, last, fixed)
        scores = jnp.where(scores[:, None] == -jnp.inf, -jnp.inf, scores[:, None] + log_probs)
        if problem.ends:
            # An end token counts only if it ranks within the beam, so that a beam of one is greedy.
            ranked = jnp.zeros(scores.size, bool).at[top_indices(scores.ravel(), size)].set(True)
            ranked = ranked.reshape(scores.shape)
        for end in problem.ends:
            ending = jnp.where(ranked[:, end], scores[:, end], -jnp.inf)
            ended = merged(ended, _Beam(states, jnp.full_like(last, end), tokens, ending), t, t + 1)
            scores = scores.at[:, end].set(-jnp.inf)
        picks = top_indices(scores.ravel(), size)
        parents, last = jnp.divmod(picks, problem.vocabulary)
        states, tokens = jax.tree.map(lambda leaf: leaf[parents], (states, tokens))
        return _Beam(states, last, tokens.at[:, t].set(last), scores.ravel()[picks]), ended

    def advance_all(carry: _Carry, t: Array) -> _Carry:
        return jax.vmap(advance, (0, 0, None))(carry, problem.fixed, t)

    def is_over(carry: _Carry, t: Array) -> Array:
        """Whether no prefix can still beat the results, given that log-probabilities only fall."""
        (*_, scores), ended = carry
        steps = jnp.stack([t + 1, jnp.int32(longest)]).astype(scores.dtype)
        upper_bound = scores.max(axis=1) / (steps**penalty).max()
        return ((upper_bound <= ended.scores[:, -1]) | jnp.isnan(ended.scores[:, -1])).all()

    carry = jax.vmap(begin)(problem.state, problem.start, problem.finished, problem.zero)
    beams, ended = until(is_over, advance_all, carry, longest)
    return jax.vmap(lambda ended, beams: merged(ended, beams, longest, longest))(ended, beams)


def checked_sizes(beam_size: int, num_best: int | None, name: str = "num_best") -> tuple[int, int]:
    """The size of the beam, and how many results are wanted."""
    size = checks.integer("beam_size", beam_size)
    wanted = 1 if num_best is None else checks.integer(name, num_best)
    if wanted > size:
        raise ValueError(f"{name} is {wanted}. Pass at most beam_size={size}.")
    return size, wanted


def top_indices(scores: Array, count: int) -> Array:
    """The indices of the highest scores. NaN ranks first, so that it reaches the caller."""
    return lax.top_k(jnp.where(jnp.isnan(scores), jnp.inf, scores), count)[1]
