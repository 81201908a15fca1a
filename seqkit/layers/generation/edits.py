"""The options that change a step's logits before a token is chosen."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base import checks
from seqkit._base.arrays import is_concrete, mark_invalid
from seqkit.decoding import closures
from seqkit.decoding.problem import Problem
from seqkit.layers.stateless import Function

ProcessLogits: TypeAlias = Callable[[Array, Array, Array], Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Edits:
    """A ``Problem.edit``. An option that does nothing is None, and then costs nothing.

    Attributes:
        fingerprint: Identifies what ``process`` computes. None if it cannot go through ``jit``.
    """

    repetition_penalty: Array | None
    min_length: Array | None
    process: ProcessLogits | None
    ends: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    fingerprint: str | None = dataclasses.field(default="", metadata={"static": True})

    @property
    def needs_prompt(self) -> bool:
        return self.repetition_penalty is not None

    def __call__(self, logits: Array, tokens: Array, length: Array, seen: Array | None) -> Array:
        """``seen`` flags the tokens of the prompt, if there is a ``repetition_penalty``."""
        size = logits.shape[0]
        # An update at this id is dropped, where one at -1 would hit the last token.
        tokens = jnp.where(jnp.arange(tokens.shape[0], dtype=jnp.int32) < length, tokens, size)
        if self.repetition_penalty is not None and seen is not None:
            seen = jnp.pad(seen[:size], (0, max(size - seen.shape[0], 0)))
            penalty = self.repetition_penalty.astype(logits.dtype)
            lowered = jnp.where(logits < 0, logits * penalty, logits / penalty)
            logits = jnp.where(seen.at[tokens].set(True, mode="drop"), lowered, logits)
            logits = mark_invalid(~((penalty > 0) & (penalty < jnp.inf)), logits)
        if self.min_length is not None:
            is_end = np.isin(np.arange(size), self.ends)
            logits = jnp.where(is_end & (length < self.min_length), -jnp.inf, logits)
        return logits if self.process is None else _processed(self.process, logits, tokens, length)

    def for_problem(self, problem: Problem) -> "Edits | None":
        """The edits as an argument of a compiled search, or None if they change nothing."""
        if self.process is None:
            return self if jax.tree.leaves(self) else None
        shapes = (
            jax.ShapeDtypeStruct((problem.vocabulary,), problem.zero.dtype),
            jax.ShapeDtypeStruct((problem.max_length,), jnp.int32),
            jax.ShapeDtypeStruct((), jnp.int32),
        )
        process = self.process
        is_plain = not all(isinstance(leaf, Array) for leaf in jax.tree.leaves(process))
        # As a partial it counts as the user's code, whoever wrote it, and so is always traced.
        held = Function(functools.partial(process)) if is_plain else process
        fingerprint = closures.fingerprint(_processed, held, *shapes)
        process = _AnyFunction(process) if is_plain else process
        return dataclasses.replace(self, process=process, fingerprint=fingerprint)


def checked(
    repetition_penalty: Any,
    min_length: Any,
    process_logits: ProcessLogits | None,
    ends: tuple[int, ...],
    max_length: int,
) -> Edits:
    penalty = checks.array("repetition_penalty", repetition_penalty).astype(np.float32)
    checks.shape("repetition_penalty", penalty, (), "one number")
    if is_concrete(penalty):
        bad = ~(np.isfinite(penalty) & (np.asarray(penalty) > 0))
        remedy = "Pass a number above 0. Above 1 discourages repeats, and 1 does nothing."
        checks.refuse("repetition_penalty", np.asarray(penalty), np.asarray(bad), remedy)
        penalty = None if float(penalty) == 1 else penalty
    shortest = checks.integers("min_length", min_length).astype(np.int32)
    checks.shape("min_length", shortest, (), "one number")
    if is_concrete(shortest) and isinstance(max_length, int):
        remedy = f"It counts new tokens, so pass from 0 to max_length={max_length}."
        checks.in_range("min_length", shortest, max_length + 1, remedy)
        shortest = shortest if int(shortest) and ends else None
    if process_logits is not None and not callable(process_logits):
        raise TypeError(
            f"process_logits is a {type(process_logits).__name__}. "
            "Pass a function (logits, tokens, length) -> logits."
        )
    return Edits(penalty, shortest, process_logits, ends)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _AnyFunction:
    """Equal to every other, so that ``jit`` tells functions apart by their fingerprints alone.

    A ``lambda`` that is written in a call is a new object each time, and would compile each time.
    """

    function: ProcessLogits = dataclasses.field(compare=False)

    def __call__(self, *arguments: Array) -> Array:
        return self.function(*arguments)


def _processed(process: ProcessLogits, logits: Array, tokens: Array, length: Array) -> Array:
    result = process(logits, tokens, length)
    if getattr(result, "shape", None) != logits.shape:
        found = getattr(result, "shape", type(result).__name__)
        raise ValueError(
            f"process_logits returned {found}. Return one example's logits, {logits.shape}."
        )
    return jnp.asarray(result, logits.dtype)
