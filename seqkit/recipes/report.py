"""What a run leaves behind: its log, its metrics and its profile."""

import contextlib
import cProfile
import json
import pstats
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from tqdm.auto import tqdm

from seqkit.recipes.errors import InputError
from seqkit.recipes.options import RunOptions


def is_silent(options: RunOptions) -> bool:
    return options.quiet or bool(options.process_id)


def log(options: RunOptions, message: str) -> None:
    if not is_silent(options):
        tqdm.write(message, file=sys.stderr)


def prepare_folder(options: RunOptions) -> None:
    """Makes sure, before any training, that the results will have somewhere to go."""
    if options.out is None:
        return
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=options.out).close()
    except OSError as error:
        problem = f"cannot be written to ({error.strerror}). Pass another folder as --out."
        raise InputError(problem, options.out) from None


def write_metrics(options: RunOptions, metrics: dict[str, Any]) -> None:
    if options.out is not None and not options.process_id:
        record = {**metrics, "options": vars(options)}
        (options.out / "metrics.json").write_text(json.dumps(record, indent=2, default=str) + "\n")


@contextlib.contextmanager
def python_profile(options: RunOptions) -> Iterator[None]:
    """Runs the block under cProfile, if asked to."""
    if options.profile != "python":
        yield
        return
    with cProfile.Profile() as profiler:
        yield
    path = (options.out or Path()) / "profile.pstats"
    profiler.dump_stats(path)
    if not options.quiet:
        pstats.Stats(profiler, stream=sys.stderr).sort_stats("cumulative").print_stats(15)
    log(options, f"Wrote {path}. Read it with: python -m pstats {path}")


@contextlib.contextmanager
def device_trace(options: RunOptions) -> Iterator[None]:
    """Takes a JAX trace of the block."""
    path = (options.out or Path()) / "trace"
    with jax.profiler.trace(path, create_perfetto_trace=True):
        yield
    log(options, f"Wrote {path}. Open it with XProf, or its perfetto_trace.json.gz with Perfetto.")
