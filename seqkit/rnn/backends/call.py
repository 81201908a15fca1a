"""What a back end is given."""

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
