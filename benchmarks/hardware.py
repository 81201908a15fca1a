"""Runs the GPU tests and then the benchmark, within a time limit. It installs nothing."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu"]
TESTS = ["tests/rnn/backends/fused/test_hardware.py", "tests/test_accelerator.py"]
TESTS_SHARE = 0.4


def start(command: list[str], log: Path | None = None) -> subprocess.Popen[bytes]:
    # The processes share the GPU, so none may take most of its memory at the start.
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if log is None:
        return subprocess.Popen(command, env=environment)
    with log.open("wb") as file:
        return subprocess.Popen(command, env=environment, stdout=file, stderr=subprocess.STDOUT)


def finish(process: subprocess.Popen[bytes], deadline: float) -> int | None:
    """The exit status, or None if the process had to be stopped, as a kernel that hangs must be."""
    try:
        return process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        return None


def run_tests(out: Path, deadline: float) -> bool:
    """The tests are nearly all compilation, so they are dealt out among several processes."""
    listing = subprocess.run([*PYTEST, "--collect-only", *TESTS], capture_output=True, text=True)
    names = [line for line in listing.stdout.splitlines() if "::" in line]
    if listing.returncode:
        sys.exit(listing.stdout + listing.stderr)
    count = min(os.cpu_count() or 1, 12)
    logs = [out / f"tests_{i}.txt" for i in range(count)]
    processes = [start([*PYTEST, "-v", *names[i::count]], log) for i, log in enumerate(logs)]
    statuses = [finish(process, deadline) for process in processes]
    for status, log in zip(statuses, logs, strict=True):
        last = ["no output", *log.read_text().splitlines()][-1]
        print(f"{log}: {'out of time at ' * (status is None)}{last}", flush=True)
    return statuses == [0] * count


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hardware", description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5, help="for all of it (default: 9.5)")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="default: runs/gpu")
    arguments, for_benchmark = parser.parse_known_args()
    began, seconds = time.monotonic(), 60 * arguments.minutes
    if finish(
        start([sys.executable, "-c", "import jax; jax.devices('gpu')"], Path(os.devnull)),
        began + 60,
    ):
        sys.exit("JAX finds no GPU. Install '.[cuda]', or check without one: make gpu-check")
    arguments.out.mkdir(parents=True, exist_ok=True)
    passed = run_tests(arguments.out, began + TESTS_SHARE * seconds)

    # The benchmark writes each result as it comes, and starts no suite in the last minute.
    left = (began + seconds - time.monotonic()) / 60
    options = ["--out", str(arguments.out), "--minutes", f"{max(left - 1, 0.1):.1f}"]
    status = finish(
        start([sys.executable, "-m", "benchmarks", *options, *for_benchmark]), began + seconds
    )
    if status is None:
        print(f"The benchmark ran out of time. What it finished is in {arguments.out}.")
    print(f"The tests {'passed' if passed else 'FAILED, so trust no timing'}.")
    return int(not passed or bool(status))


if __name__ == "__main__":
    sys.exit(main())
