"""Measures seqkit beside its peers on the device that is present."""

import argparse
import importlib.metadata
import importlib.util
import json
import math
import os
import platform
import sys
import time
from pathlib import Path

# JAX would otherwise take most of a GPU's memory before PyTorch gets any.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import cases, measure, report
from benchmarks.reviews import reviews
from seqkit.recipes.training.heap import keep_heap


def hardware() -> str:
    if not cases.on_cpu():
        return jax.devices()[0].device_kind
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.processor())}, {os.cpu_count()} cores"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases.SUITES, default=list(cases.SUITES))
    parser.add_argument("--imdb", type=Path, help="take lengths from this training set, not a fit")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each side (default: 5)")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="default: runs/bench")
    parser.add_argument(
        "--default-heap", action="store_true", help="leave glibc's allocator as it is"
    )
    parser.add_argument(
        "--minutes", type=float, help="start no suite after this (default: 7 on a GPU)"
    )
    arguments, start = parser.parse_args(), time.monotonic()
    if not arguments.default_heap:
        keep_heap()
    jax.config.update("jax_num_cpu_devices", cases.DEVICES)
    arguments.out.mkdir(parents=True, exist_ok=True)
    if cases.torch_sides() is None:
        print("No PyTorch for this device, so it is left out: install '.[bench]'.", file=sys.stderr)

    data, limit = reviews(arguments.imdb), measure.matmul_flops()
    packages = ["jax", "flax", *(["torch"] if cases.torch_sides() else [])]
    results = {
        "hardware": hardware(),
        "versions": {name: importlib.metadata.version(name) for name in packages},
        "lengths": "IMDB" if arguments.imdb else "a fit to IMDB",
        "kept_heap": not arguments.default_heap,
        "limit_gflops": limit / 1e9,
        "records": [],
    }
    table = [f"{hardware()}. A large product runs at {limit / 1e9:,.0f} GFLOPS.\n", report.HEADER]
    print(*table, sep="\n")
    minutes = arguments.minutes or (math.inf if cases.on_cpu() else 7)
    for suite in arguments.only:
        if time.monotonic() - start > 60 * minutes:
            print(f"Out of time, so {suite} is left out. Run it with --only {suite}.")
            continue
        for case in cases.SUITES[suite](data):
            records = measure.measure(case, arguments.rounds, limit)
            results["records"] += records
            table.append(report.table_rows(records))
            print(table[-1], flush=True)
            (arguments.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
            (arguments.out / "table.md").write_text("\n".join(table) + "\n")
    if importlib.util.find_spec("matplotlib"):
        report.draw(results["records"], hardware(), arguments.out / "chart.png")
    print(f"Wrote {arguments.out}.")


if __name__ == "__main__":
    main()
