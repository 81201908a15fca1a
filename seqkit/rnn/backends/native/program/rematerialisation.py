"""Chooses the residuals that the forward pass saves. The backward pass recomputes the rest."""

import collections

from seqkit.rnn.backends.graph import ancestors, descendants
from seqkit.rnn.backends.native.program.autodiff import LoweredStep
from seqkit.rnn.backends.native.program.ir import Buffer, Space


def residuals(step: LoweredStep) -> list[Buffer]:
    """The state and the results of matmuls, or what is computed from them if that is no larger."""
    backward = step.full_backward
    sums = [buffer for gradient in backward.weights for buffer in gradient.sums]
    roots = [backward.state, *backward.inputs, *sums]
    order = ancestors(roots)
    cotangents = descendants(order, step.cotangents)
    costly = {b for b in order if b not in cotangents and b.space is None and b.is_matmul}
    costly |= {*step.state}
    order = ancestors(roots, costly)
    uses = collections.Counter(operand for buffer in order for operand in buffer.operands)
    saved = costly & uses.keys()
    for buffer in order:
        operands = {operand for operand in buffer.operands if operand.space is not Space.SHARED}
        operands -= {*step.context}  # The backward pass reads it too.
        freed = {operand for operand in operands if uses[operand] == 1}
        no_larger = 0 < buffer.size <= sum(operand.size for operand in freed)
        if buffer.space is None and operands <= saved and no_larger:
            saved = saved - freed | {buffer}
    return sorted(saved, key=lambda buffer: buffer.number)
