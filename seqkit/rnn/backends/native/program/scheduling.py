"""Instruction scheduling: moves matmuls out of the time loop, and orders what is left."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from seqkit.rnn.backends.native.program.ir import Buffer, Phase, Space

Users: TypeAlias = Mapping[Buffer, Sequence[Buffer]]


class Stage(NamedTuple):
    """When a buffer is computed: in which phase, and after how many rounds of matmuls in it."""

    phase: Phase
    round: int


class Schedule(NamedTuple):
    """``stages`` has the buffers to compute, in the order in which they are computed."""

    stages: dict[Buffer, Stage]
    users: Users


def schedule(buffers: Sequence[Buffer], next_state: Buffer) -> Schedule:
    """``buffers`` is in topological order, and ``next_state`` is the one that ends a step."""
    order = [buffer for buffer in buffers if buffer.instructions]
    users = collections.defaultdict[Buffer, list[Buffer]](list)
    for buffer in order:
        for operand in buffer.operands:
            users[operand].append(buffer)
    phases = _phases(order, users, next_state)
    rounds = _rounds(order, users, phases)
    order.sort(key=lambda buffer: (phases[buffer], rounds[buffer], buffer.is_matmul))
    return Schedule({buffer: Stage(phases[buffer], rounds[buffer]) for buffer in order}, users)


def _phases(order: Sequence[Buffer], users: Users, next_state: Buffer) -> dict[Buffer, Phase]:
    """Loop fission. A matmul that is not on the path from one state to the next leaves the loop.

    In the prologue or the epilogue it takes a whole block of tokens at once. Element-wise work
    leaves the loop only when it must go with such a matmul.
    """
    feeds_state = {next_state}
    for buffer in reversed(order):
        if not feeds_state.isdisjoint(users[buffer]):
            feeds_state.add(buffer)
    phases: dict[Buffer, Phase] = {}
    for buffer in order:  # Those that depend on the state
        related = buffer, *buffer.operands
        if any(each.space is Space.LANE or each in phases for each in related):
            late = any(phases.get(operand) is Phase.EPILOGUE for operand in buffer.operands)
            late |= buffer.is_matmul and buffer not in feeds_state
            phases[buffer] = Phase.EPILOGUE if late else Phase.LOOP
    for buffer in reversed(order):
        if buffer not in phases:
            phase = min((phases[user] for user in users[buffer]), default=Phase.EPILOGUE)
            phases[buffer] = Phase.PROLOGUE if buffer.is_matmul and phase is Phase.LOOP else phase
    return phases


def _rounds(
    order: Sequence[Buffer], users: Users, phases: Mapping[Buffer, Phase]
) -> dict[Buffer, int]:
    """Matmuls come as soon as possible, and the rest as late as possible.

    The kernel runs all instructions between two matmuls on one tile of tokens, so this keeps most
    temporaries in the L1 cache.
    """
    rounds: dict[Buffer, int] = {}
    for buffer in order:
        operands = (each for each in buffer.operands if phases.get(each) is phases[buffer])
        rounds[buffer] = max((rounds[each] + each.is_matmul for each in operands), default=0)
    last = max(rounds.values()) + 1
    for buffer in reversed(order):
        if not buffer.is_matmul:
            later = (user for user in users[buffer] if phases[user] is phases[buffer])
            rounds[buffer] = min((rounds[user] for user in later), default=last)
    return rounds
