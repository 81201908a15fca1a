"""Measures and tests on a GPU, within a time limit, and keeps what it has so far in a few files.

Each stage is a process of its own, so a hang or a fault costs only that stage. It installs nothing.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Stage(NamedTuple):
    name: str
    """A suite of the benchmark, or the path of some tests."""
    share: int
    """Of the time. What a stage leaves unused goes to those after it."""


# The most valuable figures come first, and the fused kernel, which may hang, last.
STAGES = [
    Stage("imdb", 22),
    Stage("gpu_operations", 25),
    Stage("tests/gpu", 17),
    Stage("rows", 7),
    Stage("whole_layers", 7),
    Stage("linear", 8),
    Stage("attention", 6),
    Stage("pooling", 4),
    Stage("directions", 5),
    Stage("tests/rnn/backends/fused/test_hardware.py", 12),
    Stage("fused", 12),
]
FILES = ("summary.txt", "table.md", "results.json", "chart.png", "benchmark.txt", "tests.txt")


def run(command: list[str], environment: dict[str, str], log: Path, seconds: float) -> str:
    """Says how it ended. Its workers are stopped with it, or they would keep the GPU."""
    with log.open("ab") as file:
        streams = {"stdout": file, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, start_new_session=True, **streams
        )
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return f"FAILED with status {status}" if status else "done"


def command_for(stage: Stage, out: Path, options: list[str]) -> tuple[list[str], Path]:
    if stage.name.startswith("tests/"):
        # The tests are nearly all compilation, which spreads well over the cores.
        workers = min((os.cpu_count() or 1) // 4 * 3, 12)
        flags = ["-v", "-rfEs", "-p", "no:cacheprovider", "-m", "gpu", "-n", str(workers)]
        return [sys.executable, "-m", "pytest", *flags, stage.name], out / "tests.txt"
    flags = ["--append", "--out", str(out), "--only", stage.name, *options]
    return [sys.executable, "-m", "benchmarks", *flags], out / "benchmark.txt"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.hardware",
        description=__doc__,
        epilog="Other flags go to python -m benchmarks.",
    )
    names = [stage.name for stage in STAGES]
    parser.add_argument("--stages", nargs="+", choices=names, default=names, help="default: all")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all of it (default: 9.5)")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="default: runs/gpu")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, at toy sizes")
    arguments, options = parser.parse_known_args(argv)
    out, deadline = arguments.out.resolve(), time.monotonic() + 60 * arguments.minutes

    # The processes share the GPU, so none may take most of its memory at the start.
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
    if arguments.rehearse:
        environment |= {"SEQKIT_REHEARSE": "1", "JAX_PLATFORMS": "cpu"}
        environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        options = ["--rounds", "1", *options]
    else:
        probe = [sys.executable, "-c", "import jax; jax.devices('gpu')"]
        if run(probe, environment, Path(os.devnull), 60) != "done":
            sys.exit("JAX finds no GPU. Install '.[cuda]', or pass --rehearse to walk through it.")
    if earlier := [name for name in FILES if (out / name).exists()]:
        sys.exit(f"{out} holds {earlier[0]} from another run. Remove it, or pass another --out.")
    out.mkdir(parents=True, exist_ok=True)

    stages, endings = [stage for stage in STAGES if stage.name in arguments.stages], []
    for i, stage in enumerate(stages):
        began, (command, log) = time.monotonic(), command_for(stage, out, options)
        seconds = (deadline - began) * stage.share / sum(later.share for later in stages[i:])
        endings.append(run(command, environment, log, seconds))
        last = ["", *log.read_text(errors="replace").splitlines()][-1].strip("= ")
        line = f"{stage.name}: {endings[-1]} after {time.monotonic() - began:.0f} s. {last}"
        print(line, flush=True)
        with (out / "summary.txt").open("a") as summary:
            print(line, file=summary)
    return int(set(endings) != {"done"})


if __name__ == "__main__":
    sys.exit(main())
