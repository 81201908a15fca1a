"""Emits instructions, with common subexpression elimination and fused multiply-adds.

While a step is lowered, each of its arrays is a NumPy array of the same shape that holds the
virtual address of each element. Slices, concatenations, transposes and broadcasts are therefore
done by NumPy, and cost the kernel nothing. An element-wise operation is vectorised into one
instruction for each run of elements along which every operand has a stride of 0 or 1.
"""

import functools
from collections.abc import Hashable, Iterator
from typing import TypeAlias

import numpy as np
from jax.typing import ArrayLike

from seqkit.rnn.backends.graph import UntranslatableError
from seqkit.rnn.backends.native.program.ir import (
    PANEL,
    Buffer,
    FromWeights,
    Instruction,
    Op,
    Operand,
    Space,
)

Addresses: TypeAlias = np.ndarray

MAX_ELEMENTS, MAX_INSTRUCTIONS = 2**16, 2**12
_PAGE = 2**32  # An address is a buffer's number times this, plus an offset.
_REDUCTIONS = {Op.ADD: Op.REDUCE_SUM, Op.MAX: Op.REDUCE_MAX, Op.MIN: Op.REDUCE_MIN}


def addresses(buffer: Buffer) -> Addresses:
    return buffer.number * _PAGE + np.arange(buffer.size)


class Builder:
    """Creates the buffers of a step.

    Attributes:
        state: The buffer that holds the state when a step begins.
        budget: How many more instructions it may emit.
    """

    def __init__(self, state_size: int) -> None:
        self._buffers: list[Buffer] = []
        self._cache: dict[Hashable, Buffer] = {}
        self._factors: dict[int, Addresses] = {}
        self.budget: float = MAX_INSTRUCTIONS
        self.state = self._new(state_size, Space.LANE)

    def constant(self, value: ArrayLike) -> Addresses:
        flat = np.asarray(value).astype(np.float32).ravel()
        return addresses(self.shared(flat.tobytes(), flat.size, flat)).reshape(np.shape(value))

    def shared(self, key: Hashable, size: int, value: np.ndarray | FromWeights) -> Buffer:
        if key not in self._cache:
            self._cache[key] = self._new(size, Space.SHARED, value)
        return self._cache[key]

    def read(self, array: int, size: int) -> Buffer:
        out = self._new(size)
        self._emit(Op.READ, size, array, Operand(out, 0))
        return out

    def write(self, array: int, values: Addresses) -> Buffer:
        source, out = self._contiguous(values), self._new(0)
        self._emit(Op.WRITE, values.size, array, Operand(out, 0), source)
        return out

    def read_state(self, offset: int, size: int) -> Buffer:
        """Copies a part of the state, so that the next state can overwrite the original."""
        out = self._new(size)
        self._emit(Op.COPY, size, 0, Operand(out, 0), Operand(self.state, offset))
        return out

    def write_state(self, values: Addresses) -> Buffer:
        out = self._fill(self._new(values.size, Space.LANE), Op.COPY, values)
        # What stays in place, as the context does, needs no instruction.
        out.instructions = [i for i in out.instructions if i.operands[0].buffer is not self.state]
        return out

    def apply(self, op: Op, *operands: Addresses) -> Addresses:
        """An element-wise operation."""
        operands = np.broadcast_arrays(*operands)
        require_small(operands[0].size)
        key = op, *(each.tobytes() for each in operands)
        if key not in self._cache:
            self._cache[key] = self._fill(self._new(operands[0].size), op, *operands)
        return addresses(self._cache[key]).reshape(operands[0].shape)

    def reduce(self, op: Op, rows: Addresses) -> Addresses:
        """Each row's sum, maximum or minimum, for ``ADD``, ``MAX`` or ``MIN``."""
        count, width = rows.shape
        if width == 1 or (count > 1 and (rows[:, 1] != rows[:, 0] + 1).any()):
            return functools.reduce(functools.partial(self.apply, op), rows.T)
        key = _REDUCTIONS[op], count, rows.tobytes()
        if key not in self._cache:
            sources, out = [self._contiguous(row) for row in rows], self._new(count)
            for i, source in enumerate(sources):
                self._emit(_REDUCTIONS[op], width, 0, Operand(out, i), source)
            self._cache[key] = out
        return addresses(self._cache[key])

    def matmul(self, left: Addresses, panels: Buffer, width: int) -> Addresses:
        """``[batch, rows, depth]`` times shared matrices ``[batch, depth, width]``."""
        batch, rows, depth = left.shape
        key = panels, left.tobytes()
        if key not in self._cache:
            sources = [self._contiguous(row) for row in left.reshape(-1, depth)]
            out = self._new(batch * rows * width)
            for i, source in enumerate(sources):
                matrix = Operand(panels, i // rows * (panels.size // batch))
                self._emit(Op.MATMUL, width, depth, Operand(out, i * width), source, matrix)
            self._cache[key] = out
        return addresses(self._cache[key]).reshape(batch, rows, width)

    def accumulate(self, values: Addresses) -> Buffer:
        """The sum of ``values`` over all tokens."""
        out = self._new(values.size, Space.SUMS)
        return self._fill(out, Op.ADD, addresses(out), values)

    def accumulate_matmul(self, left: Addresses, right: Addresses) -> Buffer:
        """The sum over all tokens of ``[batch, height, depth] @ [batch, depth, width]``."""
        (batch, height, depth), width = left.shape, right.shape[2]
        factors = [
            (b, self._contiguous(left[b, :, k]), self._contiguous(right[b, k], PANEL))
            for b, k in np.ndindex(batch, depth)
        ]
        out = self._new(batch * height * width, Space.TOTALS)
        for b, *pair in factors:
            self._emit(Op.OUTER, width, height, Operand(out, b * height * width), *pair)
        return out

    def _new(
        self, size: int, space: Space | None = None, value: np.ndarray | FromWeights | None = None
    ) -> Buffer:
        self._buffers.append(Buffer(len(self._buffers), size, space, value))
        return self._buffers[-1]

    def _emit(self, op: Op, width: int, depth: int, out: Operand, *operands: Operand) -> None:
        self.budget -= 1
        if self.budget < 0:
            raise UntranslatableError(
                f"takes a step of up to {MAX_INSTRUCTIONS:,} instructions, but this cell needs more"
            )
        out.buffer.instructions.append(Instruction(op, width, depth, out, operands))

    def _fill(self, out: Buffer, op: Op, *operands: Addresses) -> Buffer:
        flat = np.stack([each.ravel() for each in operands])
        if op is Op.MUL:
            self._factors[out.number] = flat
        elif op is Op.ADD:
            op, flat = self._fuse_multiply(flat)
        for begin, end, strides in _vectorise(flat):
            sources = map(self._operand, flat[:, begin], strides)
            self._emit(op, end - begin, 0, Operand(out, begin), *sources)
        return out

    def _fuse_multiply(self, terms: Addresses) -> tuple[Op, Addresses]:
        """Turns ``a * b + c`` into one instruction, which usually leaves ``a * b`` as dead code."""
        for term, other in (terms[::-1], terms):
            numbers, offsets = np.divmod(term, _PAGE)
            if numbers[0] in self._factors and (numbers == numbers[0]).all():
                return Op.MUL_ADD, np.stack([*self._factors[numbers[0]][:, offsets], other])
        return Op.ADD, terms

    def _contiguous(self, values: Addresses, alignment: int = 1) -> Operand:
        flat = values.ravel()
        if flat[0] % alignment or (np.diff(flat) != 1).any():
            flat = self.apply(Op.COPY, flat)
        return self._operand(flat[0], 1)

    def _operand(self, address: int, stride: int) -> Operand:
        number, offset = divmod(int(address), _PAGE)
        return Operand(self._buffers[number], offset, int(stride))


def require_small(size: int) -> None:
    if not 0 < size <= MAX_ELEMENTS:
        raise UntranslatableError(
            f"takes arrays of 1 to {MAX_ELEMENTS:,} elements in a step, but one has {size:,}"
        )


def _vectorise(rows: Addresses) -> Iterator[tuple[int, int, np.ndarray]]:
    """Splits the columns into runs, within which each row has a constant stride of 0 or 1."""
    count, strides = rows.shape[1], np.diff(rows, append=-1)
    changes = np.flatnonzero((np.diff(strides) != 0).any(axis=0))
    begin = 0
    while begin < count:
        if ((strides[:, begin] == 0) | (strides[:, begin] == 1)).all():
            end, run = int(changes[np.searchsorted(changes, begin)]) + 2, strides[:, begin]
        else:
            end, run = begin + 1, np.zeros(len(rows))
        yield begin, end, run
        begin = end
