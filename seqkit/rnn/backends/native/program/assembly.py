"""Makes a program of some buffers: which to keep, when to make each, and where it lies."""

import collections
import enum
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from seqkit.rnn.backends.native.program.builder import (
    PANEL,
    Buffer,
    Instruction,
    Op,
    Operand,
    Space,
    padded,
    read_by,
)
from seqkit.rnn.backends.native.program.graph import ancestors
from seqkit.rnn.backends.native.program.translate import Translation

Phase = enum.IntEnum("Phase", "BEFORE STEP AFTER", start=0)
_Time: TypeAlias = tuple[Phase, int]
"""A phase, and how many rounds of products come first in it."""
_FIELDS = 16


class Program(NamedTuple):
    """What a pass is given.

    Attributes:
        text: A row for each ``Instruction`` of native/program/program.h.
        widths: Of each space.
        offsets: Of each buffer in its space.
        shared: The buffers that the caller must lay end to end, each ``padded``.
        inputs: Which of the step's arrays it reads, and ``outputs`` which it writes.
    """

    text: np.ndarray
    widths: list[int]
    offsets: dict[Buffer, int]
    shared: list[Buffer]
    inputs: list[int]
    outputs: list[int]


def forward(step: Translation, keep: bool) -> Program:
    ends, record = (step.forward, _record(step)) if keep else (step.value, [])
    order = ancestors([ends.state, *ends.outputs, *record])
    return _Assembly(
        {buffer: buffer.instructions for buffer in order}, ends.state, record
    ).program()


def backward(step: Translation, wanted: Iterable[Buffer], absent: Collection[Buffer]) -> Program:
    """``absent`` would read gradients of zero. As in JAX, nothing is computed from those alone."""
    record, ends = _record(step), [step.backward.state, *wanted]
    order, given = ancestors(ends, record), {*step.d_state, *step.d_y} - {*absent}
    null = _descendants(order, absent) - _descendants(order, given)
    zeros = {buffer for buffer in null if buffer.space is None and buffer.size}

    def unfused(each: Instruction) -> Instruction:
        if each.op is Op.MULADD and any(factor.buffer in zeros for factor in each.operands[:2]):
            return each._replace(op=Op.COPY, operands=each.operands[2:])
        return each

    work = {b: [*map(unfused, b.instructions)] for b in ancestors(ends, {*record, *zeros})}
    for buffer in zeros & {operand for user in work for operand in user.operands}:
        fill = Instruction(Op.COPY, buffer.size, 0, Operand(buffer, 0), [Operand(step.zero, 0, 0)])
        work |= {step.zero: [], buffer: [fill]}
    return _Assembly(work, step.backward.state, record).program()


def _descendants(order: Iterable[Buffer], roots: Iterable[Buffer]) -> set[Buffer]:
    found = set(roots)
    for buffer in order:
        if not found.isdisjoint(buffer.operands):
            found.add(buffer)
    return found


def _record(step: Translation) -> list[Buffer]:
    """What the backward pass does not compute again: states and products, or less if it can."""
    totals = [buffer for gradient in step.d_weights for buffer in gradient.terms.values()]
    ends = [step.backward.state, *step.backward.outputs, *totals]
    order = ancestors(ends)
    gradients = _descendants(order, [*step.d_state, *step.d_y])
    costly = {b for b in order if b not in gradients and b.space is None and b.is_product}
    costly |= {*step.state}
    order = ancestors(ends, costly)
    readers = collections.Counter(operand for buffer in order for operand in buffer.operands)
    record = costly & readers.keys()
    for buffer in order:
        own = {operand for operand in buffer.operands if operand.space is not Space.SHARED}
        spared = {operand for operand in own if readers[operand] == 1}
        if (
            buffer.space is None
            and own <= record
            and 0 < buffer.size <= sum(b.size for b in spared)
        ):
            record = record - spared | {buffer}
    return sorted(record, key=lambda buffer: buffer.number)


class _Assembly:
    """``work`` has the instructions to run, and ``state`` is the buffer that ends a step."""

    def __init__(
        self, work: dict[Buffer, list[Instruction]], state: Buffer, record: Sequence[Buffer]
    ) -> None:
        self.work, self.state, self.record = work, state, record
        self.order = sorted((buffer for buffer in work if work[buffer]), key=lambda b: b.number)
        self.operands = {buffer: read_by(work[buffer], buffer) for buffer in work}
        self.users = collections.defaultdict[Buffer, list[Buffer]](list)
        for buffer in self.order:
            for operand in self.operands[buffer]:
                self.users[operand].append(buffer)
        self.products = {b for b in self.order if work[b][0].op in (Op.PRODUCT, Op.OUTER)}

    def program(self) -> Program:
        times = self._times(self._phases())
        order = sorted(self.order, key=lambda b: (times[b], b in self.products))
        shared = [buffer for buffer in self.work if buffer.space is Space.SHARED]
        shared.sort(key=lambda buffer: callable(buffer.value))
        spaces = {b: self._space(b, times) for b in [*self.record, *self.work]}
        offsets, widths = self._offsets([*shared, *order], spaces)
        steps = [(times[buffer][0], each) for buffer in order for each in self.work[buffer]]
        arrays = {op: [s.depth for _, s in steps if s.op is op] for op in (Op.READ, Op.WRITE)}

        text = np.zeros((len(steps), _FIELDS), np.int32)
        for row, (phase, (op, width, depth, out, operands)) in zip(text, steps, strict=True):
            fields = [phase, op, width, arrays[op].index(depth) if op in arrays else depth]
            for buffer, offset, step in (out, *operands):
                fields += spaces[buffer], offsets.get(buffer, 0) + offset, step
            row[: len(fields)] = fields
        return Program(text, widths, offsets, shared, *arrays.values())

    def _phases(self) -> dict[Buffer, Phase]:
        """Products leave the loop if they can, and take along only what must go with them."""
        looped, feeding = {b for b in self.work if b.space is Space.LANE}, {self.state}
        phases: dict[Buffer, Phase] = {}
        for buffer in reversed(self.order):
            if not feeding.isdisjoint(self.users[buffer]):
                feeding.add(buffer)
        for buffer in self.order:
            if buffer in looped or not looped.isdisjoint(self.operands[buffer]):
                looped.add(buffer)
                late = any(phases.get(operand) is Phase.AFTER for operand in self.operands[buffer])
                late |= buffer in self.products and buffer not in feeding
                phases[buffer] = Phase.AFTER if late else Phase.STEP
        for buffer in reversed(self.order):
            if buffer not in looped:
                phase = min((phases[user] for user in self.users[buffer]), default=Phase.AFTER)
                early = buffer in self.products and phase is Phase.STEP
                phases[buffer] = Phase.BEFORE if early else phase
        return phases

    def _times(self, phases: dict[Buffer, Phase]) -> dict[Buffer, _Time]:
        """Products come as early as they can, and the rest as late, so that few tiles end."""
        rounds: dict[Buffer, int] = {}
        for buffer in self.order:
            near = (o for o in self.operands[buffer] if phases.get(o) is phases[buffer])
            rounds[buffer] = max((rounds[o] + (o in self.products) for o in near), default=0)
        last = max(rounds.values()) + 1
        for buffer in reversed(self.order):
            if buffer not in self.products:
                near = (user for user in self.users[buffer] if phases[user] is phases[buffer])
                rounds[buffer] = min((rounds[user] for user in near), default=last)
        return {buffer: (phases[buffer], rounds[buffer]) for buffer in self.order}

    def _space(self, buffer: Buffer, times: dict[Buffer, _Time]) -> Space:
        if buffer in self.record:
            return Space.RECORD
        if buffer.space is not None:
            return buffer.space
        group = [buffer, *self.users[buffer]]
        if self.products.isdisjoint(group) and len({times[each] for each in group}) == 1:
            return Space.TILE
        return Space.LANE if all(times[each][0] is Phase.STEP for each in group) else Space.BLOCK

    def _offsets(
        self, order: Sequence[Buffer], spaces: dict[Buffer, Space]
    ) -> tuple[dict[Buffer, int], list[int]]:
        """Each buffer takes the first gap that fits. A temporary leaves it after its last user."""
        offsets, widths = dict[Buffer, int](), [0] * len(Space)
        live: list[set[Buffer]] = [set() for _ in Space]
        last_users = {operand: b for b in order for operand in self.operands[b]}

        def place(buffer: Buffer) -> None:
            # The sums lie at the start of the totals too.
            own = live[Space.TOTALS if buffer.space is Space.SUMS else spaces[buffer]]
            offset = 0
            for other in sorted(own, key=offsets.__getitem__):
                if offset + buffer.size > offsets[other]:
                    offset = max(offset, offsets[other] + padded(other.size))
            offsets[buffer] = offset
            own.add(buffer)
            widths[spaces[buffer]] = max(widths[spaces[buffer]], offset + padded(buffer.size))

        for buffer in [self.state, *self.record, *(b for b in order if b.space is Space.SUMS)]:
            place(buffer)
        for buffer in order:
            if buffer not in offsets:
                place(buffer)
            for operand in self.operands[buffer]:
                if last_users[operand] is buffer and spaces[operand] < Space.RECORD:
                    live[spaces[operand]].discard(operand)
        widths[Space.TOTALS] = max(widths[Space.TOTALS], widths[Space.SUMS])
        # Rows an odd number of cache lines apart spread over the whole cache.
        widths[Space.RECORD] |= PANEL if self.record else 0
        return offsets, widths
