"""The kernel's instruction set, and the intermediate representation that the passes work on.

An instruction says what happens to one token, and the kernel runs it for many tokens at once. A
``Buffer`` is a virtual register that holds a vector, and is assigned once.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jax import Array

from seqkit.rnn.backends.graph import Node

# native/program/program.h explains these, and a test checks that the two files agree.
Space = enum.IntEnum("Space", "TILE LANE BLOCK RESIDUALS SUMS SHARED TOTALS", start=0)
Phase = enum.IntEnum("Phase", "PROLOGUE LOOP EPILOGUE", start=0)
Op = enum.IntEnum(
    "Op",
    "READ WRITE MATMUL OUTER REDUCE_SUM REDUCE_MAX REDUCE_MIN "
    "COPY BFLOAT NEG ABS SIGN FLOOR CEIL ROUND SQRT RSQRT EXP EXPM1 LOG LOG1P TANH LOGISTIC "
    "SIN COS ATAN ERF ERFC ADD SUB MUL DIV MAX MIN POW REM EQ NE LT LE SELECT MUL_ADD",
    start=0,
)
PANEL = 16
"""The kernel reads a matrix in panels of this many columns."""

FromWeights: TypeAlias = Callable[[Mapping[Node, Array]], Array]
"""Computes a flat array of float32 from the weights, in JAX, before the kernel runs."""


class Operand(NamedTuple):
    """A vector within a buffer. A stride of 0 broadcasts one element."""

    buffer: "Buffer"
    offset: int
    stride: int = 1


class Instruction(NamedTuple):
    """``depth`` is a matrix's height, or for ``READ`` and ``WRITE`` the index of an array."""

    op: Op
    width: int
    depth: int
    out: Operand
    operands: Sequence[Operand]


@dataclasses.dataclass(eq=False)
class Buffer:
    """A vector for each token, with the instructions that compute it.

    Attributes:
        number: Its place in a topological order.
        size: How many elements it has.
        space: Where it must be stored, or None to leave that to register allocation.
        value: What it holds, if it is in ``Space.SHARED``.
    """

    number: int
    size: int
    space: Space | None = None
    value: np.ndarray | FromWeights | None = None
    instructions: list[Instruction] = dataclasses.field(default_factory=list, repr=False)

    @functools.cached_property
    def operands(self) -> list["Buffer"]:
        read = (operand.buffer for each in self.instructions for operand in each.operands)
        return [buffer for buffer in dict.fromkeys(read) if buffer is not self]

    @property
    def is_matmul(self) -> bool:
        return any(each.op in (Op.MATMUL, Op.OUTER) for each in self.instructions[:1])


def padded(size: int) -> int:
    """Rounds up to a whole number of panels."""
    return -(-size // PANEL) * PANEL
