"""The checked arguments that every search is given, and the hypotheses that it returns."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks, compiling, meshes
from seqkit._base.arrays import PyTree, as_int32, is_flax, select, varying_as, widen
from seqkit.decoding import closures, constants
from seqkit.ragged import Ragged

TokenStep: TypeAlias = Callable[..., tuple[PyTree, Array]]
"""``(state, token) -> (state, logits)``. If there is a context, it is the third argument."""
Ends: TypeAlias = int | Sequence[int] | None
T = TypeVar("T")


class Fixed(NamedTuple):
    """What an example's steps read and never change. Its beams share one copy."""

    context: PyTree
    of_state: constants.Constants


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """The arguments of a search. It is a pytree of arrays if ``step`` is such a ``Partial``.

    Attributes:
        state: ``[batch, ...]``, without the parts that are in ``fixed``.
        fixed: ``[batch, ...]``. A search must keep it out of its loop's carry.
        finished: ``[batch]``, the examples that ended in an earlier search.
        zero: ``[batch]``, the initial scores, typed to suit a loop's carry under ``shard_map``.
            They are 0, or NaN for an example whose ``finished`` flag is neither 0 nor 1.
        ends: The end tokens.
        fingerprint: Identifies what ``step`` computes, so that a compiled search can be reused. It
            is None if the search must be traced and compiled on every call.
        edit: ``(scores, tokens, t, context) -> scores``, which changes the scores of one
            sequence's token ``t``, given its tokens so far, ``[max_length]``. As in transformers,
            it gets logits when choosing one token, and log-probabilities in a beam search. That
            search stops early on the assumption that those stay at most 0.
    """

    step: TokenStep
    state: PyTree
    fixed: Fixed
    start: Array
    finished: Array
    zero: Array
    max_length: int = dataclasses.field(metadata={"static": True})
    ends: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    vocabulary: int = dataclasses.field(metadata={"static": True})
    with_state: bool = dataclasses.field(metadata={"static": True})
    fingerprint: str | None = dataclasses.field(metadata={"static": True})
    edit: Callable[[Array, Array, Array, PyTree], Array] | None = None

    def logits(self, state: PyTree, token: Array, fixed: Fixed) -> tuple[PyTree, Array]:
        """One step of one example."""
        whole = constants.join(state, fixed.of_state)
        whole, logits = _stepped(self.step, whole, token, fixed.context)
        # A negative token would wrap around in most embedding tables, and give plausible numbers.
        logits = jnp.where(token < 0, jnp.nan, widen(meshes.gathered(logits)))
        return constants.split(whole)[0], logits

    def log_probs(self, state: PyTree, token: Array, fixed: Fixed) -> tuple[PyTree, Array]:
        state, logits = self.logits(state, token, fixed)
        return state, jax.nn.log_softmax(logits)

    def edited(self, scores: Array, tokens: Array, t: Array, fixed: Fixed) -> Array:
        return scores if self.edit is None else self.edit(scores, tokens, t, fixed.context)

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
    context: PyTree = None,
) -> Problem:
    given = checks.integers("start", start), finished, _checked_context(context, step)
    (start, finished, context), step = meshes.gathered(given), _as_pytree(step)
    if not jax.tree.leaves(state) and start.ndim == 1:
        batch = start.shape[0]
    elif not jax.tree.leaves(state) and jax.tree.leaves(context):
        batch = checks.table("context", context, "batch")[1]
    else:
        state, batch = checks.table("state", state, "batch")
    checks.leading("context", context, (batch,), "batch")
    start = as_int32(checks.one_or_each("start", start, batch, "batch"))
    ended = checks.flags("finished", False if finished is None else finished)
    ended = jnp.asarray(checks.one_or_each("finished", ended, batch, "batch"))
    fingerprint = None
    if isinstance(step, jax.tree_util.Partial):
        fingerprint = closures.fingerprint(_first_step, step, state, start, context)
    first_step = _first_step if fingerprint is None else _jitted(_first_step, ("fingerprint",))
    after, logits = jax.eval_shape(lambda: first_step(step, state, start, context, fingerprint))
    if getattr(logits, "ndim", 0) != 2:
        raise ValueError("step must return (state, logits), with logits [vocabulary].")
    zero = checks.nan_for_invalid_flags(widen(jnp.zeros_like(logits, shape=(batch,))), finished)
    state = jax.tree.map(_typed_as, state, after)
    state, of_state = constants.split(state)
    everything = after, logits, start, ended, context
    state, start, ended, zero = varying_as((state, start, ended, zero), everything)
    return Problem(
        step,
        state,
        varying_as(Fixed(context, of_state), everything),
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


@jax.custom_jvp
def frozen_under_grad(over: Array, before: PyTree, after: PyTree) -> PyTree:
    """``after``, but under differentiation ``before`` where the search is ``over``.

    What is over is never used again, and freezing it would copy every state in every iteration.
    Under differentiation the loop cannot stop early, and a state that overflowed to infinity would
    make the gradients NaN.
    """
    return after


@frozen_under_grad.defjvp
def _frozen_jvp(
    primals: tuple[Array, PyTree, PyTree], tangents: tuple[Array, PyTree, PyTree]
) -> tuple[PyTree, PyTree]:
    return jax.jvp(functools.partial(select, primals[0]), primals[1:], tangents[1:])


@functools.cache
def _jitted(function: Callable[..., T], static: tuple[str, ...]) -> Callable[..., T]:
    return compiling.jit(function, static_argnames=static)


def _as_pytree(step: TokenStep) -> TokenStep:
    """A pytree's method as a ``Partial``, so that its weights are arguments of the search."""
    if inspect.ismethod(step) and not jax.tree_util.all_leaves([step.__self__]):
        owner = step.__self__
        return step if is_flax(owner) else jax.tree_util.Partial(step.__func__, owner)
    if meshes.first_sharding(step) is None:
        return step
    # Only a layer knows how to compute with a share of its weights.
    return jax.tree.map(
        lambda n: n if _is_layer(n) else meshes.gathered(n), step, is_leaf=_is_layer
    )


def _is_layer(node: object) -> bool:
    return hasattr(node, "step") and hasattr(node, "zero_state")


def _checked_context(context: PyTree, step: TokenStep) -> PyTree:
    for_layers = "A layer's step needs none: start from what layer(x, context=memory) returns."
    if context is not None and not checks.accepts(step, 3):
        raise TypeError(
            f"context was given, but step does not take (state, token, context). {for_layers}"
        )
    nodes = jax.tree.leaves(context, lambda node: isinstance(node, Ragged))
    if any(isinstance(node, Ragged) for node in nodes):
        raise TypeError(
            "context holds a Ragged, whose rows are not examples. Pass arrays [batch, ...], such "
            f"as memory.to_padded(). {for_layers}"
        )
    return jax.tree.map(jnp.asarray, checks.arrays("context", context, 1))


def _stepped(step: TokenStep, state: PyTree, token: Array, context: PyTree) -> tuple[PyTree, Array]:
    return step(state, token) if context is None else step(state, token, context)


def _first_step(
    step: TokenStep, state: PyTree, start: Array, context: PyTree, fingerprint: str | None = None
) -> tuple[PyTree, Array]:
    """``fingerprint`` is here only to be part of the cache key of ``jit``."""
    step = functools.partial(_stepped, step)
    state, logits = jax.vmap(step)(meshes.gathered(state), start, context)
    return state, meshes.gathered(logits)


def _typed_as(leaf: Array, like: jax.ShapeDtypeStruct) -> Array:
    """A leaf of the state as a step returns it: in that dtype, and divided as on that mesh."""
    leaf, sharding = jnp.asarray(leaf, like.dtype), like.sharding
    if sharding is None or not any(sharding.spec):
        return meshes.gathered(leaf)
    return meshes.placed(leaf, sharding, *sharding.spec)


def end_tokens(end: Ends) -> tuple[int, ...]:
    """The distinct end tokens, in order."""
    if isinstance(end, str):
        raise TypeError(f"end is {end!r}. Pass that token's id, which the tokenizer gives.")
    given: Any = () if end is None else end if np.iterable(end) else [end]
    return tuple(sorted({checks.integer("end", token, minimum=0) for token in given}))


def _ends(end: Ends, vocabulary: int) -> tuple[int, ...]:
    if max(tokens := end_tokens(end), default=-1) >= vocabulary:
        raise ValueError(f"end is {end}, but step scores {vocabulary} tokens. Pass one of them.")
    return tokens
