"""Generates sequences from a step function: greedily, by sampling or by beam search.

A step function is ``(state, token) -> (state, logits)`` for one example, with any pytree as its
state. A search stops once its result is settled. Under ``grad`` it takes all ``max_length`` steps.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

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
    varying_axes,
)
from seqkit.decoding import search
from seqkit.decoding.search import TokenStep
from seqkit.ragged import Ragged
from seqkit.ragged.sharding import on_every_device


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
    problem = search.checked(step, state, start, max_length, end, with_state)
    return _decoded(*search.stepwise(problem, lambda example, t, log_probs: log_probs.argmax()))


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
    problem = search.checked(step, state, start, max_length, end, with_state)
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

    return _decoded(*search.stepwise(problem, draw))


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
    problem = search.checked(step, state, start, max_length, end, with_state)
    size, wanted = (
        checks.integer("beam_size", beam_size),
        checks.integer("num_results", num_results),
    )
    if wanted > size:
        raise ValueError(f"num_results is {wanted}. Pass at most beam_size={size}.")
    best = flatten_slots(search.beams(problem, size, wanted, length_penalty))
    found = best.scores != -jnp.inf
    tokens = _as_ragged(best.tokens, jnp.where(found, best.lengths, 0), found)
    finished = found & (best.lengths < problem.max_length)
    return Decoded(tokens, best.scores, finished)._with(*best.resume)


def _decoded(found: search.Hypotheses, finished: Array) -> Decoded:
    tokens = _as_ragged(found.tokens, found.lengths, jnp.ones_like(finished))
    return Decoded(tokens, found.scores, finished)._with(*found.resume)


def _as_ragged(tokens: Array, lengths: Array, in_use: Array) -> Ragged:
    x = Ragged.from_padded(tokens, lengths)
    return Ragged(select(x.mask, tokens), x.segment_ids, in_use)
