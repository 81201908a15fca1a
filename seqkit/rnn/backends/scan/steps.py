"""The innermost loop: a scan over the steps of one block, time-major."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
from jax import Array, lax

from seqkit._arrays import PyTree, select

Step: TypeAlias = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]


class Steps(NamedTuple):
    """What the loop reads. Every leaf is ``[time, rows, ...]``."""

    x: PyTree
    fresh: Array
    """Where the carried state is dropped before the step."""
    start: PyTree
    """The state to use there instead, or None for zeros."""


def entering(state: PyTree, steps: Steps) -> PyTree:
    """The state that a step sees, given the state that was carried up to it."""
    return select(~steps.fresh, state, steps.start)


def scan_steps(step: Step, state: PyTree, steps: Steps, unroll: int) -> tuple[PyTree, PyTree]:
    """Runs ``step`` along every row. Returns the state after each step, and each output."""

    def body(state: PyTree, now: Steps) -> tuple[PyTree, PyTree]:
        state, y = jax.vmap(step)(entering(state, now), now.x)
        return state, (state, y)

    return lax.scan(body, state, steps, unroll=unroll)[1]
