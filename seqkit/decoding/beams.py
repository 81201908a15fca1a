"""Beam search, which keeps the best few prefixes for each example."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base import checks, meshes
from seqkit._base.arrays import PyTree, flatten_slots, select
from seqkit._base.loops import until
from seqkit.decoding.problem import Fixed, Hypotheses, Problem, frozen_under_grad


class _Beam(NamedTuple):
    states: PyTree
    last: Array
    tokens: Array
    scores: Array


_Carry = tuple[_Beam, Hypotheses]


def search(
    problem: Problem, penalty: ArrayLike, size: int, wanted: int, limit: ArrayLike | None = None
) -> Hypotheses:
    """The best hypotheses, ``[batch, wanted]``. If there are fewer, the rest score ``-inf``.

    ``limit`` is a smaller ``max_length``, which may be traced.
    """
    penalty = jnp.asarray(penalty, problem.zero.dtype)
    longest = jnp.asarray(problem.max_length if limit is None else limit, jnp.int32)

    def merged(kept: Hypotheses, beams: _Beam, length: ArrayLike, steps: ArrayLike) -> Hypotheses:
        states, last, tokens, log_probs = beams
        scores = log_probs / jnp.asarray(steps, log_probs.dtype) ** penalty
        lengths = jnp.full(size, length, jnp.int32)
        new = Hypotheses(tokens, lengths, scores, problem.resume(states, last))
        both = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), kept, new)
        return picked(both, top_indices(both.scores, wanted))

    def begin(state: PyTree, start: Array, finished: Array, zero: Array) -> _Carry:
        states, last, impossible = jax.tree.map(
            lambda a: lax.broadcast(a, (size,)), (state, start, zero - jnp.inf)
        )
        tokens = jnp.zeros_like(last, shape=(size, problem.max_length))
        # The start is the only prefix, or the only result if the example has finished already.
        live, over = select(
            finished, (impossible, impossible.at[0].set(0)), (impossible.at[0].set(0), impossible)
        )
        ended = Hypotheses(tokens, tokens[:, 0], over, problem.resume(states, last))
        return _Beam(states, last, tokens, live), jax.tree.map(lambda a: a[:wanted], ended)

    def advance(carry: _Carry, fixed: Fixed, t: Array) -> _Carry:
        (states, last, tokens, scores), ended = carry
        states, log_probs = jax.vmap(problem.log_probs, (0, 0, None))(states, last, fixed)
        log_probs = jax.vmap(problem.edited, (0, 0, None, None))(log_probs, tokens, t, fixed)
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
        states, tokens = picked((states, tokens), parents)
        return _Beam(states, last, tokens.at[:, t].set(last), scores.ravel()[picks]), ended

    def advance_all(carry: _Carry, t: Array) -> _Carry:
        after = jax.vmap(advance, (0, 0, None))(carry, problem.fixed, t)
        return after if limit is None else frozen_under_grad(t >= longest, carry, after)

    def is_over(carry: _Carry, t: Array) -> Array:
        """Whether no prefix can still beat the results, given that log-probabilities only fall."""
        (*_, scores), ended = carry
        steps = jnp.stack([t + 1, longest]).astype(scores.dtype)
        upper_bound = scores.max(axis=1) / (steps**penalty).max()
        worst = ended.scores[:, -1]
        return ((upper_bound <= worst) | jnp.isnan(worst)).all() | (t >= longest)

    carry = jax.vmap(begin)(problem.state, problem.start, problem.finished, problem.zero)
    beams, ended = until(is_over, advance_all, carry, problem.max_length)
    return jax.vmap(lambda ended, beams: merged(ended, beams, longest, longest))(ended, beams)


def results(best: Hypotheses, limit: ArrayLike) -> tuple[Hypotheses, Array, Array]:
    """The hypotheses of a search along one axis, which of them ended, and which exist."""
    best = flatten_slots(best)
    found = best.scores != -jnp.inf
    best = best._replace(lengths=jnp.where(found, best.lengths, 0))
    return best, found & (best.lengths < limit), found


def picked(tree: PyTree, index: Array) -> PyTree:
    """``leaf[index]`` for each leaf. On a mesh, its other axes stay divided as they were."""
    return jax.tree.map(lambda a: a.at[index].get(out_sharding=meshes.after_gather(a, index)), tree)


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
