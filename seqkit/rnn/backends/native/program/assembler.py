"""Runs the last passes on a lowered step, and encodes its instructions for the kernel."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from seqkit.rnn.backends.graph import ancestors
from seqkit.rnn.backends.native.program import allocation, rematerialisation, scheduling
from seqkit.rnn.backends.native.program.autodiff import LoweredStep
from seqkit.rnn.backends.native.program.ir import Buffer, Op, Space

_FIELDS = 16  # The phase, op, width and depth, and four operands of a space, offset and stride.


class Program(NamedTuple):
    """One pass of a step, ready to run.

    Attributes:
        code: A row for each ``Instruction`` of native/program/program.h.
        widths: The size of each memory space.
        offsets: Each buffer's offset in its space.
        shared: The buffers that the caller must concatenate, each ``padded``, as ``Space.SHARED``.
        inputs: Which of the step's arrays it reads.
        outputs: Which arrays it writes.
    """

    code: np.ndarray
    widths: list[int]
    offsets: dict[Buffer, int]
    shared: list[Buffer]
    inputs: list[int]
    outputs: list[int]


def forward(step: LoweredStep, save_residuals: bool) -> Program:
    state, outputs = step.forward if save_residuals else step.inference
    residuals = rematerialisation.residuals(step) if save_residuals else []
    return _assemble(ancestors([state, *outputs, *residuals]), state, residuals)


def backward(step: LoweredStep, d_state: Buffer, wanted: Iterable[Buffer]) -> Program:
    residuals = rematerialisation.residuals(step)
    buffers = ancestors([d_state, *wanted], residuals)
    assert set(step.state).isdisjoint(buffers), "the backward pass needs a state that was not saved"
    return _assemble(buffers, d_state, residuals)


def _assemble(buffers: Sequence[Buffer], state: Buffer, residuals: Sequence[Buffer]) -> Program:
    """``buffers`` holds only what the results need, so dead code is already eliminated."""
    schedule = scheduling.schedule(buffers, state)
    shared = [buffer for buffer in buffers if buffer.space is Space.SHARED]
    shared.sort(key=lambda buffer: callable(buffer.value))  # Constants first
    spaces, offsets, widths = allocation.allocate(schedule, state, residuals, shared)

    listing = [(stage.phase, i) for b, stage in schedule.stages.items() for i in b.instructions]
    arrays = {op: [i.depth for _, i in listing if i.op is op] for op in (Op.READ, Op.WRITE)}
    code = np.zeros((len(listing), _FIELDS), np.int32)
    for row, (phase, (op, width, depth, out, operands)) in zip(code, listing, strict=True):
        fields = [phase, op, width, arrays[op].index(depth) if op in arrays else depth]
        for buffer, offset, stride in (out, *operands):
            fields += spaces[buffer], offsets[buffer] + offset, stride
        row[: len(fields)] = fields
    return Program(code, widths, offsets, shared, *arrays.values())
