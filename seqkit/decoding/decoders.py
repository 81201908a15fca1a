"""Generates sequences from a step function: greedily, by sampling or by beam search.

A step function is ``(state, token) -> (state, logits)`` for one example, with any pytree as its
state. A search stops early once its result cannot change. Under ``grad`` it takes all
``max_length`` steps. If the step is a pytree's method, such as ``model.step``, a repeated call
compiles nothing.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqkit._base.arrays import PyTree, mark_invalid, select
from seqkit.decoding import beams, constants, sampling
from seqkit.decoding.problem import Ends, Hypotheses, Problem, TokenStep, checked, solved
from seqkit.ragged import Ragged


class _Found(NamedTuple):
    tokens: Ragged
    scores: Array
    finished: Array


@jax.tree_util.register_pytree_with_keys_class
class Decoded(_Found):
    """The result of a search. It unpacks as ``tokens, scores, finished``.

    Attributes:
        tokens: int32, one sequence a row, without the start token or the end token.
        scores: Each sequence's log-probability, its end token included. If a score is NaN,
            that sequence's tokens mean nothing, and are set to an id that no vocabulary has.
        finished: Whether each ended with an end token, as opposed to reaching ``max_length``.
        state: With ``with_state=True``, each sequence's state after every token but ``last``.
            The state from ``generate`` has read ``last`` too: pass it to ``generate`` as it is.
        last: With ``with_state=True``, each sequence's last token, which may be an end token. To
            continue a decoder's search, pass it ``state``, ``last`` as ``start``, and ``finished``.
    """

    state: PyTree = None
    last: Array | None = None

    def _with(self, state: PyTree, last: Array | None) -> "Decoded":
        self.state, self.last = state, last
        return self

    def _replace(self, **fields: Any) -> "Decoded":
        resume = fields.pop("state", self.state), fields.pop("last", self.last)
        return Decoded(*super()._replace(**fields))._with(*resume)

    __replace__ = _replace

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, PyTree]], None]:
        names = *self._fields, "state", "last"
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def tree_unflatten(cls, _: None, fields: Sequence[PyTree]) -> "Decoded":
        return cls(*fields[:3])._with(*fields[3:])


def greedy_decode(
    step: TokenStep,
    state: PyTree,
    start: ArrayLike,
    *,
    max_length: int,
    end: Ends = None,
    with_state: bool = False,
    finished: ArrayLike | None = None,
    context: PyTree = None,
) -> Decoded:
    """Greedy decoding: takes the likeliest token at each step.

    Args:
        step: ``(state, token) -> (state, logits)``, for one example.
        state: ``[batch, ...]``, each example's state before its first step.
        start: The first token to feed: one for all, or ``[batch]``.
        max_length: The most steps to take. The end token counts as one.
        end: The token that ends a sequence, or several, or None for none.
        with_state: Also returns the ``state`` and the ``last`` token, from which to continue.
        finished: ``[batch]``, flags the examples that ended in an earlier search. They get no
            tokens, and keep their state.
        context: A pytree ``[batch, ...]`` that the step reads and never changes, such as an
            encoder's outputs. The step is then ``(state, token, context) -> (state, logits)``.
            An example's beams share it without a copy.

    Examples:
        >>> def count(state, token):
        ...     return state, jax.nn.one_hot(token + 1, 5)
        >>> found = sk.greedy_decode(count, jnp.zeros(2), jnp.array([0, 2]), max_length=9, end=4)
        >>> [s.tolist() for s in sk.unpack(found.tokens)]
        [[1, 2, 3], [3]]
    """
    problem = checked(step, state, start, max_length, end, finished, with_state, context)
    return decoded(problem, *solved(sampling.extend, problem))


def sample_decode(
    step: TokenStep,
    state: PyTree,
    start: ArrayLike,
    *,
    key: Array,
    max_length: int,
    end: Ends = None,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
    with_state: bool = False,
    finished: ArrayLike | None = None,
    context: PyTree = None,
) -> Decoded:
    """Samples each token from the model. The other arguments are as in ``greedy_decode``.

    Scores are the model's own log-probabilities, before ``temperature``, ``top_k`` and ``top_p``.

    Args:
        key: One key, or ``[batch]``. With a key of its own, an example's samples do not depend on
            the rest of the batch. With one for all, example ``i`` uses ``fold_in(key, i)``. If the
            devices of a ``shard_map`` share the key, ``i`` counts across the global batch.
        temperature: Divides the logits. Below 1 sharpens the distribution, and 0 is greedy. It
            may be ``[batch]``.
        top_k: Samples only among this many likeliest tokens.
        top_p: Nucleus sampling, applied after ``top_k``: samples only among the smallest set of
            likeliest tokens whose probabilities add up to this much. It may be ``[batch]``.
    """
    problem = checked(step, state, start, max_length, end, finished, with_state, context)
    sizes = problem.start.shape[0], problem.vocabulary
    options, count = sampling.checked(key, temperature, top_k, top_p, *sizes)
    return decoded(problem, *solved(sampling.extend, problem, options, top_k=count))


def beam_search(
    step: TokenStep,
    state: PyTree,
    start: ArrayLike,
    *,
    beam_size: int,
    max_length: int,
    end: Ends = None,
    length_penalty: float = 0.0,
    num_best: int | None = None,
    num_results: int = 1,
    with_state: bool = False,
    finished: ArrayLike | None = None,
    context: PyTree = None,
) -> Decoded:
    """Beam search: keeps the likeliest prefixes at each step.

    The other arguments are as in ``greedy_decode``.

    Args:
        beam_size: How many unfinished prefixes to keep. A sequence finishes if its end token
            is among the ``beam_size`` best continuations, and then takes no place in the beam.
        length_penalty: A score is the log-probability divided by ``steps ** length_penalty``, where
            the end token counts as a step. 0 favours short sequences, and 1 takes the mean.
        num_best: How many to return, up to ``beam_size``. Example ``i``'s ``k``-th best has the
            id ``i * num_best + k``, which is unused if fewer sequences are possible. By default,
            only the best.
        num_results: The earlier name of ``num_best``.
    """
    problem = checked(step, state, start, max_length, end, finished, with_state, context)
    if num_best is not None and num_results != 1:
        raise ValueError("Both num_best and num_results were given. Pass only num_best.")
    name, count = ("num_results", num_results) if num_best is None else ("num_best", num_best)
    size, wanted = beams.checked_sizes(beam_size, count, name)
    best = solved(beams.search, problem, length_penalty, size=size, wanted=wanted)
    return decoded(problem, *beams.results(best, problem.max_length), wanted)


def decoded(
    problem: Problem,
    found: Hypotheses,
    finished: Array,
    in_use: Array | None = None,
    per_example: int = 1,
) -> Decoded:
    """The public result. Each example has ``per_example`` consecutive hypotheses."""
    state, last = found.resume
    if problem.with_state:
        kept = problem.fixed.of_state
        if per_example > 1:
            kept = beams.picked(kept, jnp.arange(finished.shape[0], dtype=jnp.int32) // per_example)
        state = constants.join(state, kept)
    x = Ragged.from_padded(mark_invalid(jnp.isnan(found.scores), found.tokens), found.lengths)
    tokens = Ragged(
        select(x.mask, x.values), x.segment_ids, x.segment_mask if in_use is None else in_use
    )
    return Decoded(tokens, found.scores, finished)._with(state, last)
