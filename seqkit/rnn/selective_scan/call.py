"""What a back end of ``selective_scan`` is given."""

from typing import NamedTuple, TypeAlias

from jax import Array

from seqkit.ragged import Ragged

Result: TypeAlias = tuple[Array, Array]
"""The final states, and the values of the outputs."""


class Selection(NamedTuple):
    """The inputs of one step.

    Attributes:
        queries: ``[state_size]``, the paper's ``C``.
        keys: ``[state_size]``, the paper's ``B``.
        values: ``[channels]``, the paper's ``dt * x``.
        durations: ``[channels]``, the paper's time step ``dt``.
    """

    queries: Array
    keys: Array
    values: Array
    durations: Array


class Call(NamedTuple):
    """The arguments of ``selective_scan``."""

    x: Ragged
    rates: Array
    initial: Array | None
    reset: Array | None
    done: Array | None
