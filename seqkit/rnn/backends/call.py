"""What a back end is given."""

import dataclasses
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import Array

from seqkit._base.arrays import PyTree
from seqkit.ragged import Ragged

Result: TypeAlias = tuple[PyTree, PyTree]
"""The final states, and the outputs' values."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of ``dynamic_rnn``."""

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
    """The key for recurrent dropout, or None if that is off."""
    options: Options
    reset_to: PyTree = None
    """The states after a flag, ``[num_segments, ...]``. None stands for zeros."""
    context: PyTree = None
    """``[num_segments, ...]``. Unless it is None, the cell is a function of three arguments."""
