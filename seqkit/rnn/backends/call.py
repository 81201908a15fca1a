"""What a back end is given, and how it says no."""

import dataclasses
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import Array

from seqkit._base.arrays import PyTree
from seqkit.ragged import Ragged

Result: TypeAlias = tuple[PyTree, PyTree]
"""The final states, and the values of the outputs."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of ``dynamic_rnn`` that shape the program."""

    kernel: str = "auto"
    reverse: bool = False
    with_states: bool = False
    shrink: bool = False
    remat: int | None = None
    unroll: int | None = None
    parallel: bool | None = None
    recurrent_dropout: float = 0.0

    @property
    def forced(self) -> bool:
        return self.kernel != "auto"

    def first_set(self, *names: str) -> str | None:
        return next((name for name in names if getattr(self, name)), None)


class Call(NamedTuple):
    """The checked arguments of ``dynamic_rnn``. It is a pytree, unless the cell is a function."""

    cell: Any
    x: Ragged
    initial: PyTree
    """None stands for the zero state of a ``Cell``."""
    reset: Array | None
    done: Array | None
    key: Array | None
    """For recurrent dropout, if that is on."""
    options: Options
    reset_to: PyTree = None
    """The states after a flag, ``[num_segments, ...]``. None stands for zeros."""


class Refusal(NamedTuple):
    problem: str
    """It completes a sentence that begins with the back end's name."""
    remedy: str = ""


class Unsupported(ValueError):
    """The back end that was asked for cannot run a call that the scan can."""

    def __init__(self, kernel: str, refusal: Refusal) -> None:
        super().__init__(kernel, refusal)

    def __str__(self) -> str:
        return self.worded('kernel="{}"')

    def worded(self, choice: str) -> str:
        """The message, for a user who picks a kernel by writing ``choice.format(name)``."""
        kernel, (problem, remedy) = self.args
        either = f"{remedy}, or pass" if remedy else "Pass"
        return f"{choice.format(kernel)} {problem}. {either} {choice.format('scan')}."
