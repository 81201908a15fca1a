"""Register allocation: gives each buffer a memory space and an offset, by a linear scan."""

from collections.abc import Sequence
from typing import NamedTuple

from seqkit.rnn.backends.native.program.ir import PANEL, Buffer, Phase, Space, padded
from seqkit.rnn.backends.native.program.scheduling import Schedule

_TEMPORARY = Space.TILE, Space.LANE, Space.BLOCK


class Allocation(NamedTuple):
    """Where each buffer is stored, and how many elements each space needs."""

    spaces: dict[Buffer, Space]
    offsets: dict[Buffer, int]
    widths: list[int]


def allocate(
    schedule: Schedule, next_state: Buffer, residuals: Sequence[Buffer], shared: Sequence[Buffer]
) -> Allocation:
    """Each buffer takes the first gap that fits, and a temporary frees it after its last use."""
    order = list(schedule.stages)
    spaces = {buffer: _space(buffer, schedule) for buffer in order}
    spaces |= dict.fromkeys(residuals, Space.RESIDUALS) | dict.fromkeys(shared, Space.SHARED)
    offsets, widths = dict[Buffer, int](), [0] * len(Space)
    live: list[set[Buffer]] = [set() for _ in Space]
    last_use = {operand: buffer for buffer in order for operand in buffer.operands}

    def place(buffer: Buffer) -> None:
        # The kernel adds the sums to the start of the totals, so the two share their offsets.
        neighbours = live[Space.TOTALS if buffer.space is Space.SUMS else spaces[buffer]]
        offset = 0
        for other in sorted(neighbours, key=offsets.__getitem__):
            if offset + buffer.size > offsets[other]:
                offset = max(offset, offsets[other] + padded(other.size))
        offsets[buffer] = offset
        neighbours.add(buffer)
        widths[spaces[buffer]] = max(widths[spaces[buffer]], offset + padded(buffer.size))

    sums = [buffer for buffer in order if buffer.space is Space.SUMS]
    for buffer in [next_state, *residuals, *sums, *shared]:
        place(buffer)
    for buffer in order:
        if buffer not in offsets:
            place(buffer)
        for operand in buffer.operands:
            if operand not in spaces:  # The entering state, which the next one overwrites.
                spaces[operand], offsets[operand] = Space.LANE, offsets[next_state]
            elif last_use[operand] is buffer and spaces[operand] in _TEMPORARY:
                live[spaces[operand]].discard(operand)
    widths[Space.TOTALS] = max(widths[Space.TOTALS], widths[Space.SUMS])
    # Rows that are an odd number of cache lines apart spread over all sets of the cache.
    widths[Space.RESIDUALS] |= PANEL if residuals else 0
    return Allocation(spaces, offsets, widths)


def _space(buffer: Buffer, schedule: Schedule) -> Space:
    """The space with the shortest lifetime that covers all of a buffer's uses."""
    if buffer.space is not None:
        return buffer.space
    group = [buffer, *schedule.users[buffer]]
    stages = {schedule.stages[each] for each in group}
    if len(stages) == 1 and not any(each.is_matmul for each in group):
        return Space.TILE
    return Space.LANE if all(stage.phase is Phase.LOOP for stage in stages) else Space.BLOCK
