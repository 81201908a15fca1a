"""What every search is given, checked once, and what it gives back."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import PyTree, as_int32, is_flax, varying_as, widen

TokenStep: TypeAlias = Callable[[PyTree, Array], tuple[PyTree, Array]]
Ends: TypeAlias = int | Sequence[int] | None
T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """It is a pytree if ``step`` is a ``Partial``.

    Attributes:
        finished: ``[batch]``, the examples that ended in an earlier search.
        zero: ``[batch]`` scores, typed to suit a loop's carry under ``shard_map``.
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

    def log_probs(self, state: PyTree, token: Array) -> tuple[PyTree, Array]:
        # A negative token would wrap round in most tables, and give plausible numbers.
        state, logits = self.step(state, token)
        return state, jnp.where(token < 0, jnp.nan, jax.nn.log_softmax(widen(logits)))

    def resume(self, state: PyTree, token: Array) -> tuple[PyTree, Array | None]:
        """What a sequence goes on from, if that was asked for."""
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
    finished = checks.flags("finished", False if finished is None else finished)
    finished = jnp.asarray(checks.one_or_each("finished", finished, batch, "batch"))
    first_step = _jitted(_first_step, ()) if _is_pytree(step) else _first_step
    after, logits = jax.eval_shape(lambda: first_step(step, state, start))
    if getattr(logits, "ndim", 0) != 2:
        raise ValueError("step must return (state, logits), with logits [vocabulary].")
    zero = widen(jnp.zeros_like(logits, shape=(batch,)))
    state = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), state, after)
    carried = varying_as((state, start, finished, zero), (after, logits, start, finished))
    state, start, finished, zero = carried
    return Problem(
        step,
        state,
        start,
        finished,
        zero,
        max_length=checks.integer("max_length", max_length),
        ends=_ends(end, logits.shape[1]),
        vocabulary=logits.shape[1],
        with_state=bool(with_state),
    )


def solved(search: Callable[..., T], problem: Problem, *arrays: PyTree, **sizes: object) -> T:
    """Runs a search. It is compiled once for all calls, if the step is a pytree."""
    if _is_pytree(problem.step):
        search = _jitted(search, tuple(sizes))
    return search(problem, *arrays, **sizes)


@functools.cache
def _jitted(function: Callable[..., T], static: tuple[str, ...]) -> Callable[..., T]:
    return compiling.jit(function, static_argnames=static)


def _as_pytree(step: TokenStep) -> TokenStep:
    """A layer's method as a ``Partial``. A plain function's closure may change unseen."""
    if inspect.ismethod(step) and not jax.tree_util.all_leaves([step.__self__]):
        whole = jax.tree_util.Partial(step.__func__, step.__self__)
        return whole if _is_pytree(whole) and not is_flax(step.__self__) else step
    return step


def _is_pytree(step: TokenStep) -> bool:
    return isinstance(step, jax.tree_util.Partial) and all(
        isinstance(leaf, Array | np.ndarray) for leaf in jax.tree.leaves(step)
    )


def _first_step(step: TokenStep, state: PyTree, start: Array) -> tuple[PyTree, Array]:
    return jax.vmap(step)(state, start)


def _ends(end: Ends, vocabulary: int) -> tuple[int, ...]:
    given: Any = () if end is None else list(end) if isinstance(end, Set) else end
    several = isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0
    tokens = {checks.integer("end", token, minimum=0) for token in (given if several else [given])}
    if max(tokens, default=-1) >= vocabulary:
        raise ValueError(f"end is {end}, but step scores {vocabulary} tokens. Pass one of them.")
    return tuple(sorted(tokens))
