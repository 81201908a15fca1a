"""Prints the programs that the kernel would run for a step, for reading and for debugging."""

import itertools

from seqkit._base.arrays import PyTree
from seqkit.ragged import Ragged
from seqkit.rnn.backends.native.program import assembler
from seqkit.rnn.backends.native.program.assembler import Program
from seqkit.rnn.backends.native.program.hoisting import HoistedStep
from seqkit.rnn.backends.native.program.ir import Op, Phase, Space, padded
from seqkit.rnn.cells.base import Step


def disassemble_step(step: Step, x: Ragged, initial_state: PyTree) -> str:
    """The forward and the backward program of a training step that wants every gradient."""
    lowered = HoistedStep(step, initial_state, x).cell.lowered
    d_state, d_inputs, d_weights = lowered.full_backward
    wanted = [*d_inputs, *(buffer for gradient in d_weights for buffer in gradient.sums)]
    forward = assembler.forward(lowered, save_residuals=True)
    backward = assembler.backward(lowered, d_state, wanted)
    return f"forward\n{disassemble(forward)}\nbackward\n{disassemble(backward)}"


def disassemble(program: Program) -> str:
    """Decodes the very array that the kernel is given, with a line for each instruction."""
    lines = []
    for phase, rows in itertools.groupby(program.code.tolist(), lambda row: row[0]):
        lines.append(f"  {Phase(phase).name.lower()}:")
        lines += [f"    {_instruction(program, row)}" for row in rows]
    return "\n".join(lines)


def _instruction(program: Program, row: list[int]) -> str:
    op, width, depth = Op(row[1]), row[2], row[3]

    def operand(index: int, size: int = width) -> str:
        space, offset, stride = row[4 + 3 * index : 7 + 3 * index]
        place = f"{offset}:{offset + size}" if stride and size > 1 else offset
        return f"{Space(space).name.lower()}[{place}]"

    match op:
        case Op.READ:
            return f"{operand(0)} = read input {program.inputs[depth]}"
        case Op.WRITE:
            return f"output {program.outputs[depth]} = write {operand(1)}"
        case Op.MATMUL:
            return f"{operand(0)} = matmul {operand(1, depth)}, {operand(2, depth * padded(width))}"
        case Op.OUTER:
            return f"{operand(0, depth * width)} += outer {operand(1, depth)}, {operand(2)}"
        case Op.REDUCE_SUM | Op.REDUCE_MAX | Op.REDUCE_MIN:
            return f"{operand(0, 1)} = {op.name.lower()} {operand(1)}"
    arity = 1 + (op >= Op.ADD) + (op >= Op.SELECT)
    return f"{operand(0)} = {op.name.lower()} {', '.join(map(operand, range(1, 1 + arity)))}"
