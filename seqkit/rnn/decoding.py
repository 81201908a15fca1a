"""Generates sequences from a step function: greedily, by sampling or by beam search.

A step function is ``(state, token) -> (state, logits)`` for one example, with any pytree as its
state. A search stops once its result is settled. Under ``grad`` it takes all ``max_length`` steps.
"""

from collections.abc import Callable, Hashable, Sequence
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
from seqkit._base.loops import until
from seqkit.ragged import Ragged
from seqkit.ragged.sharding import on_every_device

TokenStep = Callable[[PyTree, Array], tuple[PyTree, Array]]


class _Found(NamedTuple):
    tokens: Ragged
    scores: Array
    finished: Array


@jax.tree_util.register_pytree_with_keys_class
class Decoded(_Found):
    """What a search found. It unpacks into its first three attributes.

    Attributes:
        tokens: int32, one sequence a row, without the start token or the end token.
        scores: Each sequence's log-probability, its end token included. NaN if its logits were.
        finished: Whether each ended with the end token, as opposed to reaching ``max_length``.
        state: With ``with_state=True``, each sequence's state, which has read all but ``last``.
        last: Likewise, its last token, which may be the end token. To go on, pass the two as the
            ``state`` and the ``start`` of another search.
    """

    state: PyTree = None
    last: Array | None = None

    def _with(self, state: PyTree, last: Array | None) -> "Decoded":
        self.state, self.last = state, last
        return self

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, PyTree]], None]:
        names = *self._fields, "state", "last"
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def tree_unflatten(cls, _: None, fields: Sequence[PyTree]) -> "Decoded":
        return cls(*fields[:3])._with(*fields[3:])


@on_every_device
def greedy_decode(
    step: TokenStep,
    state: PyTree,
    start: ArrayLike,
    *,
    max_length: int,
    end: int | None = None,
    with_state: bool = False,
) -> Decoded:
    """Takes the likeliest token at each step.

    Args:
        step: ``(state, token) -> (state, logits)``, for one example.
        state: ``[batch, ...]``, each example's state before its first step.
        start: The first token to feed: one for all, or ``[batch]``.
        max_length: The most steps to take. The end token counts as one.
        end: The token that ends a sequence, or None for none.
        with_state: Also gives the ``state`` and the ``last`` token, from which to go on.

    Examples:
        >>> def count(state, token):
        ...     return state, jax.nn.one_hot(token + 1, 5)
        >>> found = sk.greedy_decode(count, jnp.zeros(2), jnp.array([0, 2]), max_length=9, end=4)
        >>> [s.tolist() for s in sk.unpack(found.tokens)]
        [[1, 2, 3], [3]]
    """
    problem = _problem(step, state, start, max_length, end, with_state)
    return _decode_stepwise(problem, lambda example, t, log_probs: log_probs.argmax())


@on_every_device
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
    top_p: float | None = None,
    with_state: bool = False,
) -> Decoded:
    """Draws each token from the model. Other arguments are as in ``greedy_decode``.

    Scores are the model's own log-probabilities, before ``temperature``, ``top_k`` and ``top_p``.

    Args:
        key: Each example's draws depend on this and on its place in the batch. Devices of a
            ``shard_map`` that share a key count places across the whole batch.
        temperature: Divides the logits. Below 1 sharpens the distribution.
        top_k: Draws only among this many likeliest tokens.
        top_p: Then only among the fewest likeliest whose probabilities add up to this much.
    """
    problem = _problem(step, state, start, max_length, end, with_state)
    if top_p is not None and is_concrete(top_p) and not 0 < top_p <= 1:
        raise ValueError(f"top_p is {top_p}. Pass a probability above 0, and at most 1.")
    if is_concrete(temperature) and not 0 < temperature < jnp.inf:
        raise ValueError(f"temperature is {temperature}. Pass one above 0, or use greedy_decode.")
    count = None if top_k is None else min(checks.integer("top_k", top_k), problem.vocabulary)

    sharing = tuple(axis for axis in varying_axes(problem.zero) if axis not in varying_axes(key))
    first = lax.axis_index(sharing) * len(problem.start) if sharing else 0

    def draw(example: Array, t: Array, log_probs: Array) -> Array:
        own = jax.random.fold_in(jax.random.fold_in(key, first + example), t)
        if count is None and top_p is None:
            return jax.random.categorical(own, log_probs / temperature)
        best, tokens = lax.top_k(log_probs, count or problem.vocabulary)
        best /= temperature
        if top_p is not None:
            probs = jax.nn.softmax(best)
            best = jnp.where((jnp.cumsum(probs) - probs < top_p) | (top_p >= 1), best, -jnp.inf)
        return tokens[jax.random.categorical(own, best)]

    return _decode_stepwise(problem, draw)


@on_every_device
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
    with_state: bool = False,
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
    problem = _problem(step, state, start, max_length, end, with_state)
    size, wanted = (
        checks.integer("beam_size", beam_size),
        checks.integer("num_results", num_results),
    )
    if wanted > size:
        raise ValueError(f"num_results is {wanted}. Pass at most beam_size={size}.")
    best = flatten_slots(_search(problem, size, wanted, length_penalty))
    found = best.scores != -jnp.inf
    tokens = _as_ragged(best.tokens, jnp.where(found, best.lengths, 0), found)
    finished = found & (best.lengths < problem.max_length)
    return Decoded(tokens, best.scores, finished)._with(*best.resume)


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
    with_state: bool

    def resume(self, state: PyTree, token: Array) -> tuple[PyTree, Array | None]:
        """What a sequence goes on from, if that was asked for."""
        return (state, token) if self.with_state else (None, None)


def _problem(
    step: TokenStep, state: PyTree, start: Any, max_length: int, end: int | None, with_state: bool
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
    return _Problem(
        normalised,
        state,
        start,
        length,
        -1 if end is None else end,
        vocabulary,
        zero,
        bool(with_state),
    )


class _Hypotheses(NamedTuple):
    tokens: Array
    lengths: Array
    scores: Array
    resume: tuple[PyTree, Array | None]


def _decode_stepwise(problem: _Problem, choose: Callable[[Array, Array, Array], Array]) -> Decoded:
    """Extends one sequence for each example, by ``choose(example, t, log_probs)``."""

    def extend(example: Array, carry: PyTree, t: Array) -> PyTree:
        state, token, found, finished = carry
        after, log_probs = problem.step(state, token)
        chosen = choose(example, t, log_probs).astype(jnp.int32)
        ends = finished | (chosen == problem.end)
        found = _Hypotheses(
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
    found = _Hypotheses(tokens, tokens[:, 0], zero, problem.resume(state, start))
    carry = state, start, found, zero != 0
    *_, found, finished = until(
        lambda carry, t: carry[-1].all(), advance, carry, problem.max_length
    )
    sequences = _as_ragged(found.tokens, found.lengths, jnp.ones_like(finished))
    return Decoded(sequences, found.scores, finished)._with(*found.resume)


def _search(problem: _Problem, size: int, wanted: int, penalty: float) -> _Hypotheses:
    """Beam search, giving ``[batch, wanted]``. A place that is not in use scores ``-inf``."""
    longest = problem.max_length

    def merged(
        kept: _Hypotheses, beams: PyTree, length: ArrayLike, steps: ArrayLike
    ) -> _Hypotheses:
        states, last, tokens, log_probs = beams
        scores = log_probs / jnp.asarray(steps, log_probs.dtype) ** penalty
        lengths = jnp.full(size, length, jnp.int32)
        new = _Hypotheses(tokens, lengths, scores, problem.resume(states, last))
        both = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), kept, new)
        return jax.tree.map(lambda leaf: leaf[_best(both.scores, wanted)], both)

    def begin(state: PyTree, start: Array, zero: Array) -> PyTree:
        states, last, never = jax.tree.map(
            lambda a: lax.broadcast(a, (size,)), (state, start, zero - jnp.inf)
        )
        tokens = jnp.zeros_like(last, shape=(size, longest))
        ended = _Hypotheses(tokens, tokens[:, 0], never, problem.resume(states, last))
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


def _as_ragged(tokens: Array, lengths: Array, in_use: Array) -> Ragged:
    x = Ragged.from_padded(tokens, lengths)
    return Ragged(select(x.mask, tokens), x.segment_ids, in_use)
