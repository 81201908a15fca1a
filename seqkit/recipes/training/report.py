"""A run's log and its profile."""

import contextlib
import cProfile
import pstats
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
from tqdm.auto import tqdm

from seqkit.recipes.options import RunOptions


def is_silent(options: RunOptions) -> bool:
    return options.quiet or bool(options.process_id)


def log(options: RunOptions, message: str) -> None:
    if not is_silent(options):
        tqdm.write(message, file=sys.stderr)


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
