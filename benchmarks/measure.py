"""Checks that the sides of a comparison agree, then times them in turn."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import seqkit as sk
from benchmarks.setting import attempt, on_cpu, size


@dataclasses.dataclass
class Side:
    """One way of doing a case's work, ready to run.

    Attributes:
        run: Does ``tokens`` real tokens of work, and returns once it is finished.
        numbers: Results that every side of the case must share, or None if it computes another.
        tolerance: The relative error allowed in those.
        compile_seconds: For one shape.
        compilations: How many shapes an epoch has.
    """

    name: str
    run: Callable[[], Any]
    tokens: int
    numbers: Sequence[float] | None = None
    tolerance: float = 1e-3
    compile_seconds: float | None = None
    compilations: int | None = None
    temp_bytes: int | None = None


@dataclasses.dataclass
class Case:
    """A piece of work. The first side is the one that the others are compared with."""

    name: str
    sides: list[Side]
    flops_per_token: float | None = None


def jax_side(
    name: str,
    function: Any,
    calls: Sequence[tuple[Any, ...]],
    tokens: int,
    *,
    numbers: Callable[[Any], Sequence[float]] | None = None,
) -> Side:
    """Compiles a jitted function for each call's shapes. ``numbers`` reads the first result."""
    calls = [jax.tree.map(_on_device, arguments) for arguments in calls]
    programs, seconds = {}, []
    for arguments in calls:
        if (key := _shapes(arguments)) not in programs:
            start = time.perf_counter()
            programs[key] = function.lower(*arguments).compile()
            seconds.append(time.perf_counter() - start)
    plan = [(programs[_shapes(arguments)], arguments) for arguments in calls]

    def run() -> Any:
        first, *_ = jax.block_until_ready([program(*arguments) for program, arguments in plan])
        return first

    return Side(
        name,
        run,
        tokens,
        numbers=numbers and numbers(plan[0][0](*plan[0][1])),
        # A GPU multiplies float32 at a lower precision, for every side.
        tolerance=1e-3 if jax.default_backend() == "cpu" else 1e-2,
        compile_seconds=statistics.median(seconds),
        temp_bytes=max(p.memory_analysis().temp_size_in_bytes for p in programs.values()),
    )


def without_kernels(*work: Any, **options: Any) -> list[Side]:
    """``jax_side`` on the plain JAX forms. There is none on a GPU, where those run anyway."""
    with sk.without_kernels():
        return [jax_side("seqkit, XLA", *work, **options)] if on_cpu() else []


def _on_device(leaf: Any) -> jax.Array:
    return leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf)


def _shapes(arguments: Any) -> tuple[Any, ...]:
    return tuple(leaf.shape for leaf in jax.tree.leaves(arguments))


def norms(tree: Any) -> list[float]:
    return [float(np.linalg.norm(np.asarray(leaf, np.float64))) for leaf in jax.tree.leaves(tree)]


def measure(case: Case, rounds: int, limit_flops: float) -> list[dict[str, Any]]:
    """A record for each side. Each round runs every side, so that drift falls on all alike."""
    first = case.sides[0]

    def agreeing(side: Side) -> Side:
        if side.numbers is not None and first.numbers is not None:
            message = f"It does not compute what {first.name} does"
            np.testing.assert_allclose(
                side.numbers, first.numbers, side.tolerance, equal_nan=False, err_msg=message
            )
        return side

    checked = (attempt(f"{case.name}: {s.name}", lambda s=s: agreeing(s)) for s in case.sides)
    case = dataclasses.replace(case, sides=[side for side in checked if side])
    repeats = [max(1, round(size(0.25, 0) / _seconds(side.run, 1))) for side in case.sides]
    times = [
        [_seconds(s.run, n) for s, n in zip(case.sides, repeats, strict=True)]
        for _ in range(rounds)
    ]
    speeds = np.array([side.tokens for side in case.sides]) / np.array(times)
    records = []
    for side, own in zip(case.sides, speeds.T, strict=True):
        ratios, speed = speeds[:, 0] / own, float(np.median(own))
        records.append(
            {
                "case": case.name,
                "side": side.name,
                "tokens_per_second": speed,
                "lead": float(np.median(ratios)),
                "lead_range": [float(ratios.min()), float(ratios.max())],
                "share_of_limit": case.flops_per_token
                and speed * case.flops_per_token / limit_flops,
                "compile_seconds": side.compile_seconds,
                "compilations": side.compilations,
                "temp_bytes": side.temp_bytes,
            }
        )
    return records


def _seconds(run: Callable[[], Any], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats
