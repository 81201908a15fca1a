"""Greedy decoding and sampling, which both extend one sequence for each example."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from seqkit._base.arrays import PyTree, mark_invalid, select, varying_axes
from seqkit._base.loops import until
from seqkit.decoding.problem import Hypotheses, Problem


class Sampling(NamedTuple):
    """The options of sampling. ``temperature`` and ``top_p`` are ``[batch]``.

    ``key`` is one for all, or ``[batch]``.
    """

    key: Array
    temperature: Array
    top_p: Array | None


class _Carry(NamedTuple):
    state: PyTree
    token: Array
    found: Hypotheses
    finished: Array


def extend(
    problem: Problem, sampling: Sampling | None = None, top_k: int | None = None
) -> tuple[Hypotheses, Array]:
    """Returns the sequences, and which of them have ended. With no ``sampling`` it is greedy."""
    # With no end token, all sequences stop together, so the loop's final state serves them all.
    snapshots = problem.with_state and bool(problem.ends)

    def advance(carry: _Carry, t: Array) -> _Carry:
        state, token, found, finished = carry
        after, log_probs = jax.vmap(problem.log_probs)(state, token, problem.fixed)
        chosen = (
            log_probs.argmax(axis=1) if sampling is None else _sample(log_probs, t, sampling, top_k)
        )
        chosen = chosen.astype(jnp.int32)
        ends = functools.reduce(jnp.logical_or, (chosen == end for end in problem.ends), finished)
        scores = found.scores + jnp.take_along_axis(log_probs, chosen[:, None], axis=1)[:, 0]
        found = Hypotheses(
            found.tokens.at[:, t].set(chosen),
            found.lengths + (~ends).astype(jnp.int32),
            jnp.where(finished, found.scores, scores),
            _snapshot(ends & ~finished, (after, chosen), found.resume)
            if snapshots
            else found.resume,
        )
        # A finished sequence is fed its last token again, so the model never sees the end token.
        return _Carry(_next_state(ends, state, after), jnp.where(ends, token, chosen), found, ends)

    state, start, given = problem.state, problem.start, problem.resume(problem.state, problem.start)
    tokens = jnp.zeros_like(start, shape=(start.shape[0], problem.max_length))
    found = Hypotheses(tokens, tokens[:, 0], problem.zero, given if snapshots else (None, None))
    carry = _Carry(state, start, found, problem.finished)
    state, token, found, finished = until(
        lambda carry, t: carry.finished.all(), advance, carry, problem.max_length
    )
    resume = select(finished, found.resume if snapshots else given, problem.resume(state, token))
    scores = found.scores if sampling is None else mark_invalid(~_is_valid(sampling), found.scores)
    return found._replace(scores=scores, resume=resume), finished


@jax.custom_jvp
def _next_state(ended: Array, state: PyTree, after: PyTree) -> PyTree:
    """The state for the next iteration, in which sequences that have ended may keep changing.

    Their states are never used again, and freezing them would copy every state in every iteration.
    They are frozen only under differentiation, where a state that overflowed to infinity would
    make the gradients NaN.
    """
    return after


@_next_state.defjvp
def _next_state_jvp(
    primals: tuple[Array, PyTree, PyTree], tangents: tuple[Array, PyTree, PyTree]
) -> tuple[PyTree, PyTree]:
    return jax.jvp(functools.partial(select, primals[0]), primals[1:], tangents[1:])


def _snapshot(ending: Array, now: PyTree, kept: PyTree) -> PyTree:
    """Saves the states of the sequences that end now. If none does, nothing is copied."""
    return lax.cond(ending.any(), lambda: select(ending, now, kept), lambda: kept)


def _sample(log_probs: Array, t: Array, sampling: Sampling, top_k: int | None) -> Array:
    def sample_one(key: Array, log_probs: Array, temperature: Array, top_p: Array | None) -> Array:
        key = jax.random.fold_in(key, t)
        scores, tokens = log_probs, jnp.arange(len(log_probs), dtype=jnp.int32)
        if top_k is not None or top_p is not None:
            scores, tokens = lax.top_k(log_probs, top_k or len(log_probs))
        divisor = jnp.where(temperature > 0, temperature, 1).astype(scores.dtype)
        scores = (scores - scores.max()) / divisor
        if top_p is not None:
            probs, top_p = jax.nn.softmax(scores), top_p.astype(scores.dtype)
            scores = jnp.where((jnp.cumsum(probs) - probs < top_p) | (top_p >= 1), scores, -jnp.inf)
        return tokens[
            jnp.where(temperature > 0, jax.random.categorical(key, scores), scores.argmax())
        ]

    keys = sampling.key if sampling.key.ndim else _key_for_each(sampling.key, log_probs)
    return jax.vmap(sample_one)(keys, log_probs, sampling.temperature, sampling.top_p)


def _key_for_each(key: Array, like: Array) -> Array:
    """Devices that share a key number their examples across the global batch."""
    batch = like.shape[0]
    sharing = tuple(axis for axis in varying_axes(like) if axis not in varying_axes(key))
    examples = jnp.arange(batch, dtype=jnp.int32) + (
        lax.axis_index(sharing) * batch if sharing else 0
    )
    return jax.vmap(jax.random.fold_in, (None, 0))(key, examples)


def _is_valid(sampling: Sampling) -> Array:
    _, temperature, top_p = sampling
    valid = (temperature >= 0) & (temperature < jnp.inf)
    return valid if top_p is None else valid & (top_p > 0) & (top_p <= 1)
