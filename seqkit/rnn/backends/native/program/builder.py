"""Writes the kernel's instructions for arrays of addresses.

An array of a step is a NumPy array that says where each of its numbers lies. So slicing, joining,
turning and broadcasting are NumPy's work here, and cost the kernel nothing. An operation becomes
one instruction for each stretch along which its operands either stand still or go on by one.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from seqkit.rnn.backends.native.program.graph import Node, UntranslatableError

Addresses: TypeAlias = np.ndarray
Make: TypeAlias = Callable[[Mapping[Node, Array]], Array]
"""From the weights to a flat array of float32."""

PANEL = 16
MOST_NUMBERS, MOST_INSTRUCTIONS = 2**16, 2**12
_APART = 2**32  # Between the first addresses of two buffers.

# As in native/program/program.h.
Space = enum.IntEnum("Space", "TILE LANE BLOCK RECORD SUMS SHARED TOTALS", start=0)
Op = enum.IntEnum(
    "Op",
    "READ WRITE PRODUCT OUTER SUM LARGEST SMALLEST "
    "COPY BFLOAT NEG ABS SIGN FLOOR CEIL ROUND SQRT RSQRT EXP EXPM1 LOG LOG1P TANH LOGISTIC "
    "SIN COS ATAN ERF ERFC ADD SUB MUL DIV MAX MIN POW REM EQ NE LT LE SELECT MULADD",
    start=0,
)
_REDUCTIONS = {Op.ADD: Op.SUM, Op.MAX: Op.LARGEST, Op.MIN: Op.SMALLEST}


class Operand(NamedTuple):
    buffer: "Buffer"
    offset: int
    step: int = 1


class Instruction(NamedTuple):
    op: Op
    width: int
    depth: int
    out: Operand
    operands: Sequence[Operand]


@dataclasses.dataclass(eq=False)
class Buffer:
    """Some numbers of one token, and the instructions that make them.

    Attributes:
        number: Its place in an order in which they can be made.
        space: Where it must lie, if that is not left open.
        value: What it holds, if that is shared.
    """

    number: int
    size: int
    space: Space | None = None
    value: np.ndarray | Make | None = None
    instructions: list[Instruction] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def operands(self) -> list["Buffer"]:
        return read_by(self.instructions, self)

    @property
    def is_product(self) -> bool:
        return any(each.op in (Op.PRODUCT, Op.OUTER) for each in self.instructions[:1])

    @property
    def addresses(self) -> Addresses:
        return self.number * _APART + np.arange(self.size)


def read_by(instructions: Sequence[Instruction], out: Buffer) -> list[Buffer]:
    read = (operand.buffer for each in instructions for operand in each.operands)
    return [buffer for buffer in dict.fromkeys(read) if buffer is not out]


class Builder:
    """The buffers of a step. The same work, asked for twice, is done once."""

    def __init__(self, state_size: int) -> None:
        self._buffers: list[Buffer] = []
        self._made: dict[Hashable, Buffer] = {}
        self._factors: dict[int, Addresses] = {}
        self._count = 0
        self.state = self._new(state_size, Space.LANE)

    def constant(self, value: ArrayLike) -> Addresses:
        return self.constants(value).addresses.reshape(np.shape(value))

    def constants(self, value: ArrayLike) -> Buffer:
        numbers = np.asarray(value).astype(np.float32).ravel()
        return self.shared(numbers.tobytes(), numbers.size, numbers)

    def shared(self, key: Hashable, size: int, value: np.ndarray | Make) -> Buffer:
        if key not in self._made:
            self._made[key] = self._new(size, Space.SHARED, value)
        return self._made[key]

    def read(self, array: int, size: int) -> Buffer:
        out = self._new(size)
        self._add(Op.READ, size, array, Operand(out, 0))
        return out

    def write(self, array: int, values: Addresses) -> Buffer:
        source, out = self._in_order(values), self._new(0)
        self._add(Op.WRITE, values.size, array, Operand(out, 0), source)
        return out

    def read_state(self, offset: int, size: int) -> Buffer:
        """A copy, so that the next state can be written at any time after it."""
        out = self._new(size)
        self._add(Op.COPY, size, 0, Operand(out, 0), Operand(self.state, offset))
        return out

    def write_state(self, values: Addresses) -> Buffer:
        return self._fill(self._new(values.size, Space.LANE), Op.COPY, values)

    def apply(self, op: Op, *operands: Addresses) -> Addresses:
        """An operation that goes element by element."""
        operands = np.broadcast_arrays(*operands)
        require_small(operands[0].size)
        key = op, *(each.tobytes() for each in operands)
        if key not in self._made:
            self._made[key] = self._fill(self._new(operands[0].size), op, *operands)
        return self._made[key].addresses.reshape(operands[0].shape)

    def reduce(self, op: Op, rows: Addresses) -> Addresses:
        """Each row's sum, maximum or minimum, for ``ADD``, ``MAX`` or ``MIN``."""
        count, width = rows.shape
        if width == 1 or (count > 1 and (rows[:, 1] != rows[:, 0] + 1).any()):
            return functools.reduce(functools.partial(self.apply, op), rows.T)
        key = _REDUCTIONS[op], count, rows.tobytes()
        if key not in self._made:
            sources, out = [self._in_order(row) for row in rows], self._new(count)
            for i, source in enumerate(sources):
                self._add(_REDUCTIONS[op], width, 0, Operand(out, i), source)
            self._made[key] = out
        return self._made[key].addresses

    def product(self, left: Addresses, panels: Buffer, width: int) -> Addresses:
        """``[batch, rows, depth]`` times a matrix for each of the batch."""
        batch, rows, depth = left.shape
        key = panels, left.tobytes()
        if key not in self._made:
            sources = [self._in_order(row) for row in left.reshape(-1, depth)]
            out = self._new(batch * rows * width)
            for i, source in enumerate(sources):
                matrix = Operand(panels, i // rows * (panels.size // batch))
                self._add(Op.PRODUCT, width, depth, Operand(out, i * width), source, matrix)
            self._made[key] = out
        return self._made[key].addresses.reshape(batch, rows, width)

    def total(self, values: Addresses) -> Buffer:
        """The sum over all tokens."""
        out = self._new(values.size, Space.SUMS)
        return self._fill(out, Op.ADD, out.addresses, values)

    def total_of_products(self, left: Addresses, right: Addresses) -> Buffer:
        """The same for ``[batch, height, depth] @ [batch, depth, width]``."""
        (batch, height, depth), width = left.shape, right.shape[2]
        factors = [
            (b, self._in_order(left[b, :, k]), self._in_order(right[b, k], PANEL))
            for b, k in np.ndindex(batch, depth)
        ]
        out = self._new(batch * height * width, Space.TOTALS)
        for b, *pair in factors:
            self._add(Op.OUTER, width, height, Operand(out, b * height * width), *pair)
        return out

    def _new(
        self, size: int, space: Space | None = None, value: np.ndarray | Make | None = None
    ) -> Buffer:
        self._buffers.append(Buffer(len(self._buffers), size, space, value))
        return self._buffers[-1]

    def _add(self, op: Op, width: int, depth: int, out: Operand, *operands: Operand) -> None:
        self._count += 1
        if self._count > MOST_INSTRUCTIONS:
            problem = f"takes a step of up to {MOST_INSTRUCTIONS:,} operations on runs of numbers"
            raise UntranslatableError(problem + ", but this cell needs more")
        out.buffer.instructions.append(Instruction(op, width, depth, out, operands))

    def _fill(self, out: Buffer, op: Op, *operands: Addresses) -> Buffer:
        flat = np.stack([each.ravel() for each in operands])
        if op is Op.MUL:
            self._factors[out.number] = flat
        elif op is Op.ADD:
            op, flat = self._with_product(flat)
        for begin, end, steps in _stretches(flat):
            sources = map(self._operand, flat[:, begin], steps)
            self._add(op, end - begin, 0, Operand(out, begin), *sources)
        return out

    def _with_product(self, terms: Addresses) -> tuple[Op, Addresses]:
        """A sum reads a product's factors, so that the product is most often never made."""
        for term, other in (terms[::-1], terms):
            numbers, offsets = np.divmod(term, _APART)
            if numbers[0] in self._factors and (numbers == numbers[0]).all():
                return Op.MULADD, np.stack([*self._factors[numbers[0]][:, offsets], other])
        return Op.ADD, terms

    def _in_order(self, values: Addresses, alignment: int = 1) -> Operand:
        flat = values.ravel()
        if flat[0] % alignment or (np.diff(flat) != 1).any():
            flat = self.apply(Op.COPY, flat)
        return self._operand(flat[0], 1)

    def _operand(self, address: int, step: int) -> Operand:
        number, offset = divmod(int(address), _APART)
        return Operand(self._buffers[number], offset, int(step))


def padded(size: int) -> int:
    return -(-size // PANEL) * PANEL


def require_small(size: int) -> None:
    if not 0 < size <= MOST_NUMBERS:
        problem = f"takes arrays of 1 to {MOST_NUMBERS:,} numbers in a step, but one has {size:,}"
        raise UntranslatableError(problem)


def _stretches(rows: Addresses) -> Iterator[tuple[int, int, np.ndarray]]:
    """Cuts the columns so that within a stretch each row has one step, of 0 or 1."""
    count, steps = rows.shape[1], np.diff(rows, append=-1)
    lasts = np.flatnonzero((np.diff(steps) != 0).any(axis=0))
    begin = 0
    while begin < count:
        if ((steps[:, begin] == 0) | (steps[:, begin] == 1)).all():
            end, own = int(lasts[np.searchsorted(lasts, begin)]) + 2, steps[:, begin]
        else:
            end, own = begin + 1, np.zeros(len(rows))
        yield begin, end, own
        begin = end
