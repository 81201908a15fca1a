"""Greedy decoding and sampling, which both extend one sequence for each example."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base import checks, meshes
from seqkit._base.arrays import PyTree, is_concrete, mark_invalid, select, varying_axes
from seqkit._base.loops import until
from seqkit.decoding.problem import Hypotheses, Problem, frozen_under_grad


class Sampling(NamedTuple):
    """The options of sampling, each ``[batch]``. ``key`` may also be one for all."""

    key: Array
    temperature: Array
    top_p: Array | None


class Carry(NamedTuple):
    """A search between two steps. ``token`` is the next to feed."""

    state: PyTree
    token: Array
    found: Hypotheses
    finished: Array


def checked(
    key: Array,
    temperature: Any,
    top_k: int | None,
    top_p: Any,
    batch: int,
    vocabulary: int,
) -> tuple[Sampling, int | None]:
    """The options as arrays, and ``top_k``, which is static."""
    temperature = _floats("temperature", temperature)
    if is_concrete(temperature):
        bad = ~(np.isfinite(temperature) & (np.asarray(temperature) >= 0))
        checks.refuse("temperature", np.asarray(temperature), bad, "Pass 0 to be greedy, or more.")
    if top_p is not None and is_concrete(top_p := _floats("top_p", top_p)):
        bad = ~((np.asarray(top_p) > 0) & (np.asarray(top_p) <= 1))
        checks.refuse("top_p", np.asarray(top_p), bad, "Pass a probability above 0, and at most 1.")
    options = Sampling(
        _keys(key, batch),
        checks.one_or_each("temperature", temperature, batch, "batch"),
        None if top_p is None else checks.one_or_each("top_p", top_p, batch, "batch"),
    )
    count = None if top_k is None else min(checks.integer("top_k", top_k), vocabulary)
    return meshes.gathered(options), count


def extend(
    problem: Problem, sampling: Sampling | None = None, top_k: int | None = None
) -> tuple[Hypotheses, Array]:
    """Returns the sequences, and which of them have ended. With no ``sampling`` it is greedy."""
    step = functools.partial(advance, problem, sampling, top_k)
    carry = until(lambda carry, t: carry.finished.all(), step, begin(problem), problem.max_length)
    return finish(problem, sampling, carry)


def begin(problem: Problem) -> Carry:
    state, start = problem.state, problem.start
    resume = problem.resume(state, start) if _takes_snapshots(problem) else (None, None)
    tokens = jnp.zeros_like(start, shape=(start.shape[0], problem.max_length))
    found = Hypotheses(tokens, tokens[:, 0], problem.zero, resume)
    return Carry(state, start, found, problem.finished)


def advance(
    problem: Problem, sampling: Sampling | None, top_k: int | None, carry: Carry, t: Array
) -> Carry:
    """Chooses each sequence's token ``t``."""
    state, token, found, finished = carry
    after, logits = jax.vmap(problem.logits)(state, token, problem.fixed)
    log_probs = edited = jax.nn.log_softmax(logits)
    if problem.edit is not None:
        edited = jax.vmap(problem.edited, (0, 0, None, 0))(logits, found.tokens, t, problem.fixed)
    chosen = edited.argmax(axis=1) if sampling is None else _sample(edited, t, sampling, top_k)
    chosen = chosen.astype(jnp.int32)
    ends = functools.reduce(jnp.logical_or, (chosen == end for end in problem.ends), finished)
    scores = found.scores + jnp.take_along_axis(log_probs, chosen[:, None], axis=1)[:, 0]
    if problem.edit is not None:
        scores = mark_invalid(jnp.isnan(edited).any(axis=1) | jnp.isinf(edited.max(axis=1)), scores)
    resume = found.resume
    if _takes_snapshots(problem):
        resume = _snapshot(ends & ~finished, (after, chosen), resume)
    found = Hypotheses(
        found.tokens.at[:, t].set(chosen),
        found.lengths + (~ends).astype(jnp.int32),
        jnp.where(finished, found.scores, scores),
        resume,
    )
    # A finished sequence is fed its last token again, so the model never sees the end token.
    return Carry(frozen_under_grad(ends, state, after), jnp.where(ends, token, chosen), found, ends)


def finish(problem: Problem, sampling: Sampling | None, carry: Carry) -> tuple[Hypotheses, Array]:
    state, token, found, finished = carry
    ended = problem.resume(problem.state, problem.start)
    if _takes_snapshots(problem):
        ended = found.resume
    resume = select(finished, ended, problem.resume(state, token))
    scores = found.scores if sampling is None else mark_invalid(~_is_valid(sampling), found.scores)
    return found._replace(scores=scores, resume=resume), finished


def _takes_snapshots(problem: Problem) -> bool:
    """With no end token, all sequences stop together, so the loop's final state serves them all."""
    return problem.with_state and bool(problem.ends)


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

    keys = sampling.key if sampling.key.ndim else key_for_each(sampling.key, log_probs)
    return jax.vmap(sample_one)(keys, log_probs, sampling.temperature, sampling.top_p)


def key_for_each(key: Array, like: Array) -> Array:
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


def _keys(key: Array, batch: int) -> Array:
    """One typed key, or ``[batch]``."""
    dtype = getattr(key, "dtype", None)
    if dtype is None or not (jnp.issubdtype(dtype, jax.dtypes.prng_key) or dtype == np.uint32):
        raise TypeError(f"key is {key!r}. Pass a random key, such as jax.random.key(0).")
    key = jax.random.wrap_key_data(key) if dtype == np.uint32 else key
    if key.ndim:
        checks.shape("key", key, (batch,), "one for all, or [batch]")
    return key


def _floats(name: str, value: ArrayLike) -> Array:
    return checks.array(name, value).astype(np.float32)
