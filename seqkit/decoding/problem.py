"""The checked arguments that every search is given, and the hypotheses that it returns."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import PyTree, as_int32, is_flax, varying_as, widen
from seqkit.decoding import closures

TokenStep: TypeAlias = Callable[[PyTree, Array], tuple[PyTree, Array]]
Ends: TypeAlias = int | Sequence[int] | None
T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """The arguments of a search. It is a pytree of arrays if ``step`` is such a ``Partial``.

    Attributes:
        finished: ``[batch]``, the examples that ended in an earlier search.
        zero: ``[batch]``, the initial scores, typed to suit a loop's carry under ``shard_map``.
            They are 0, or NaN for an example whose ``finished`` flag is neither 0 nor 1.
        ends: The end tokens.
        fingerprint: Identifies what ``step`` computes, so that a compiled search can be reused. It
            is None if the search must be traced and compiled on every call.
    """

    step: TokenStep
    state: PyTree
    start: Array
    finished: Array
    zero: Array
    max_length: int = dataclasses.field(metadata={"static": True})
    ends: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    vocabulary: int = dataclasses.field(metadata={"static": True})
    with_state: bool = dataclasses.field(metadata={"static": True})
    fingerprint: str | None = dataclasses.field(metadata={"static": True})

    def log_probs(self, state: PyTree, token: Array) -> tuple[PyTree, Array]:
        # A negative token would wrap around in most embedding tables, and give plausible numbers.
        state, logits = self.step(state, token)
        return state, jnp.where(token < 0, jnp.nan, jax.nn.log_softmax(widen(logits)))

    def resume(self, state: PyTree, token: Array) -> tuple[PyTree, Array | None]:
        """The state and the token that continue a sequence, if ``with_state`` asked for them."""
        return (state, token) if self.with_state else (None, None)


class Hypotheses(NamedTuple):
    tokens: Array
    lengths: Array
    scores: Array
    resume: tuple[PyTree, Array | None]


def checked(
    step: TokenStep,
    state: PyTree,
    start: Any,
    max_length: int,
    end: Ends,
    finished: ArrayLike | None,
    with_state: bool,
) -> Problem:
    start, step = checks.integers("start", start), _as_pytree(step)
    if jax.tree.leaves(state) or start.ndim != 1:
        state, batch = checks.table("state", state, "batch")
    else:
        batch = start.shape[0]
    start = as_int32(checks.one_or_each("start", start, batch, "batch"))
    ended = checks.flags("finished", False if finished is None else finished)
    ended = jnp.asarray(checks.one_or_each("finished", ended, batch, "batch"))
    fingerprint = None
    if isinstance(step, jax.tree_util.Partial):
        fingerprint = closures.fingerprint(_first_step, step, state, start)
    first_step = _first_step if fingerprint is None else _jitted(_first_step, ("fingerprint",))
    after, logits = jax.eval_shape(lambda: first_step(step, state, start, fingerprint))
    if getattr(logits, "ndim", 0) != 2:
        raise ValueError("step must return (state, logits), with logits [vocabulary].")
    zero = checks.nan_for_invalid_flags(widen(jnp.zeros_like(logits, shape=(batch,))), finished)
    state = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), state, after)
    carried = varying_as((state, start, ended, zero), (after, logits, start, ended))
    state, start, ended, zero = carried
    return Problem(
        step,
        state,
        start,
        ended,
        zero,
        max_length=checks.integer("max_length", max_length),
        ends=_ends(end, logits.shape[1]),
        vocabulary=logits.shape[1],
        with_state=bool(with_state),
        fingerprint=fingerprint,
    )


def solved(search: Callable[..., T], problem: Problem, *arrays: PyTree, **sizes: object) -> T:
    """Runs a search. If the step has a fingerprint, later calls reuse the compiled program."""
    if problem.fingerprint is not None:
        search = _jitted(search, tuple(sizes))
    return search(problem, *arrays, **sizes)


@functools.cache
def _jitted(function: Callable[..., T], static: tuple[str, ...]) -> Callable[..., T]:
    return compiling.jit(function, static_argnames=static)


def _as_pytree(step: TokenStep) -> TokenStep:
    """A pytree's method as a ``Partial``, so that its weights are arguments of the search."""
    if inspect.ismethod(step) and not jax.tree_util.all_leaves([step.__self__]):
        owner = step.__self__
        return step if is_flax(owner) else jax.tree_util.Partial(step.__func__, owner)
    return step


def _first_step(
    step: TokenStep, state: PyTree, start: Array, fingerprint: str | None = None
) -> tuple[PyTree, Array]:
    """``fingerprint`` is here only to be part of the cache key of ``jit``."""
    return jax.vmap(step)(state, start)


def _ends(end: Ends, vocabulary: int) -> tuple[int, ...]:
    given: Any = () if end is None else list(end) if isinstance(end, Set) else end
    several = isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0
    tokens = {checks.integer("end", token, minimum=0) for token in (given if several else [given])}
    if max(tokens, default=-1) >= vocabulary:
        raise ValueError(f"end is {end}, but step scores {vocabulary} tokens. Pass one of them.")
    return tuple(sorted(tokens))
