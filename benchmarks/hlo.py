"""Counts the kernel launches, the bytes moved and the matmul FLOPs of a compiled GPU program.

The counts are read from XLA's scheduled HLO. They say nothing of the L2 cache, occupancy, CUDA
graphs or autotuning, and do not see inside a cuDNN kernel, so they are not timings.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

Array: TypeAlias = tuple[str, list[int]]
Computation: TypeAlias = dict[str, "Instruction"]

NO_KERNEL = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"),
    *("add-dependency", "opt-barrier", "async-done", "copy-done", "fusion-done"),
}
FUSIONS = {"fusion", "fusion-start"}
COLLECTIVES = {"all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute"}
PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
IN_PLACE = {"dynamic-update-slice": 1, "scatter": -1}  # The index of the operand that is written


class Instruction(NamedTuple):
    name: str
    type: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def arrays(self) -> list[Array]:
        found = re.findall(r"(\w+)\[([\d,]*)\]", self.type)
        return [(dtype, [int(n) for n in shape.split(",") if n]) for dtype, shape in found]

    @property
    def bytes(self) -> float:
        return sum(map(_bytes, self.arrays))

    def find(self, pattern: str) -> str:
        match = re.search(pattern, self.attributes, re.IGNORECASE)
        return match[1] if match else ""

    def callee(self, key: str) -> str:
        return self.find(rf"{key}=%?([\w.\-]+)")


@dataclasses.dataclass
class Counts:
    """``round_trips`` counts the times that the host must read a loop's or a branch's condition."""

    launches: int = 0
    round_trips: int = 0
    bytes: float = 0
    flops: float = 0
    half_precision_flops: float = 0


def count(text: str, iterations: int = 1, branch: int = -1) -> Counts:
    """Counts a run of a program.

    Args:
        text: The compiled program.
        iterations: How often to count the body of a loop whose trip count depends on data.
        branch: Which branch of a conditional to count.
    """
    program, counts = _parse(text), Counts()

    def walk(name: str, times: int) -> None:
        for each in program[name].values():
            if each.opcode == "while":
                known = each.find(r'"known_trip_count":\{"n":"(\d+)"')
                walk(each.callee("body"), times * int(known or iterations))
                if not known:
                    walk(each.callee("condition"), times * iterations)
                    counts.round_trips += times * (iterations + 1)
            elif each.opcode == "conditional":
                counts.round_trips += times
                branches = re.findall(r"[\w.\-]+", each.find(r"branch_computations=\{(.*?)\}"))
                walk(branches[min(branch, len(branches) - 1)], times)
            elif each.opcode in ("call", "async-start"):
                walk(each.callee("(?:to_apply|calls)"), times)
            elif each.opcode not in NO_KERNEL and not each.find("(Allocate|Create)Buffer"):
                counts.launches += times
                counts.bytes += times * _bytes_moved(each, program[name], program)
                for flops, is_half in _matmuls(each, program[name], program):
                    counts.flops += times * flops
                    counts.half_precision_flops += times * flops * is_half

    walk("ENTRY", 1)
    return counts


class Collective(NamedTuple):
    """``bytes`` is of the larger of its operands and its results, over all ``loops`` around it."""

    kind: str
    bytes: float
    loops: int


def collectives(text: str) -> list[Collective]:
    """Every collective of a program. A loop whose trip count is data counts as one iteration."""
    program = _parse(text)

    def walk(name: str, times: int, loops: int) -> Iterator[Collective]:
        for each in (scope := program[name]).values():
            if (kind := each.opcode.removesuffix("-start")) in COLLECTIVES:
                given = sum(scope[operand].bytes for operand in each.operands)
                # The type of an asynchronous one may list its operands too.
                made = each.bytes - given * (
                    each.opcode.endswith("-start") and "reduce" not in kind
                )
                yield Collective(kind, times * max(given, made), loops)
            elif each.opcode == "while":
                trips = int(each.find(r'"known_trip_count":\{"n":"(\d+)"') or 1)
                for part in ("body", "condition"):
                    yield from walk(each.callee(part), times * trips, loops + 1)
            elif each.opcode == "conditional":
                for branch in re.findall(r"[\w.\-]+", each.find(r"computations=\{(.*?)\}")):
                    yield from walk(branch, times, loops)
            elif each.opcode in ("call", "async-start", *FUSIONS):
                yield from walk(each.callee("(?:to_apply|calls)"), times, loops)

    return list(walk("ENTRY", 1, 0))


def _parse(text: str) -> dict[str, Computation]:
    """Each computation's instructions by name, with its root last."""
    program, computation = {}, {}
    for line in text.splitlines():
        if head := re.match(r"(ENTRY )?%?([\w.\-]+) .*\{$", line):
            computation = program["ENTRY" if head[1] else head[2]] = {}
        elif m := re.match(r"\s+(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(.*)", line):
            computation[m[1]] = Instruction(
                m[1], m[2], m[3], re.findall(r"%([\w.\-]+)", m[4]), m[5]
            )
    return program


def _bytes(array: Array) -> float:
    bits = re.search(r"\d+", array[0])
    return math.prod(array[1]) * (int(bits[0]) / 8 if bits else 1)


def _bytes_moved(kernel: Instruction, scope: Computation, program: dict[str, Computation]) -> float:
    if kernel.opcode in FUSIONS:
        return _bytes_of_fusion(program[kernel.callee("calls")])
    if kernel.opcode in PARTIAL_READS:
        return 2 * kernel.bytes
    has_workspace = kernel.find('custom_call_target="[^"]*(cublas|cudnn)') and kernel.arrays[1:]
    results = kernel.arrays[:-1] if has_workspace else kernel.arrays
    return sum(map(_bytes, results)) + sum(scope[name].bytes for name in kernel.operands)


def _bytes_of_fusion(fusion: Computation) -> float:
    """A slice or a gather reads only what it takes, and an update in place writes only itself."""
    users = collections.defaultdict(list)
    for each in fusion.values():
        for i, name in enumerate(each.operands):
            users[name].append((each, i))

    def read(value: Instruction) -> float:
        return min(value.bytes, sum(read_by(value, *use) for use in users[value.name]))

    def read_by(value: Instruction, user: Instruction, index: int) -> float:
        if index == 0 and user.opcode in PARTIAL_READS:
            return read(user) if users[user.name] else user.bytes
        if index == 0 and user.opcode in IN_PLACE:
            return fusion[user.operands[-1]].bytes if user.opcode == "scatter" else 0
        if user.opcode in ("bitcast", "convert", "transpose", "pad") and users[user.name]:
            return value.bytes * read(user) / max(user.bytes, 1)
        return value.bytes

    def written(value: Instruction) -> float:
        if value.opcode in ("tuple", "bitcast"):
            return sum(written(fusion[name]) for name in value.operands)
        if value.opcode in IN_PLACE:
            return fusion[value.operands[IN_PLACE[value.opcode]]].bytes
        return value.bytes

    parameters = (each for each in fusion.values() if each.opcode == "parameter")
    return sum(map(read, parameters)) + written(list(fusion.values())[-1])


def _matmuls(
    kernel: Instruction, scope: Computation, program: dict[str, Computation]
) -> Iterator[tuple[int, bool]]:
    """The FLOPs of each matmul in a kernel, and whether both of its factors have 16 bits."""
    if kernel.opcode in FUSIONS:
        fusion = program[kernel.callee("calls")]
        for each in fusion.values():
            yield from _matmuls(each, fusion, program)
    elif kernel.opcode == "dot" or kernel.find('target="(__cublas)'):
        axes = re.findall(r"\d+", kernel.find(r'lhs_contracting_dim\w*"?[=:][{\[]([^}\]]*)'))
        (left, shape), (right, _) = (scope[name].arrays[0] for name in kernel.operands[:2])
        depth = math.prod(shape[int(axis)] for axis in axes)
        yield 2 * depth * math.prod(kernel.arrays[0][1]), "16" in left and "16" in right
