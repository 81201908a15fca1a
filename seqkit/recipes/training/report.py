"""Logging and profiling for a run."""

import contextlib
import cProfile
import io
import os
import pstats
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import jax
from tqdm.auto import tqdm

from seqkit.recipes.options import RunOptions
from seqkit.recipes.writing import atomic_write


def is_silent(options: RunOptions) -> bool:
    return options.quiet or bool(options.process_id)


def is_watched() -> bool:
    """Whether the log goes to a terminal or a notebook, where a line can be redrawn."""
    return "ipykernel" in sys.modules or sys.stderr.isatty()


def log(options: RunOptions, message: str) -> None:
    if not is_silent(options):
        say(message)


def say(message: str) -> None:
    """Writes to the log. Training continues even if the log's pipe closes or its disk fills."""
    try:
        tqdm.write(message, file=sys.stderr)
    except OSError:
        discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """Redirects a broken stream to /dev/null, so that Python's flush at exit does not fail."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextlib.contextmanager
def python_profile(options: RunOptions) -> Iterator[None]:
    """Runs the block under cProfile, if asked to."""
    if options.profile != "python":
        yield
        return
    with cProfile.Profile() as profiler:
        yield
    path = (options.out or Path()) / "profile.pstats"
    with atomic_write(path) as draft:
        profiler.dump_stats(draft)
    pstats.Stats(profiler, stream=(top := io.StringIO())).sort_stats("cumulative").print_stats(15)
    log(options, f"{top.getvalue()}Wrote {path}. Read it with: python -m pstats {path}")


@contextlib.contextmanager
def device_trace(options: RunOptions) -> Iterator[None]:
    """Takes a JAX trace of the block."""
    path = (options.out or Path()) / "trace"
    with jax.profiler.trace(path, create_perfetto_trace=True):
        yield
    log(options, f"Wrote {path}. Open it with XProf, or its perfetto_trace.json.gz with Perfetto.")
