"""Lets the processes of a JAX job take a step together, and fail together."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from seqkit.checkpoint.manifests import CheckpointError

# An error reaches the other processes as the first of these that it is, or else as the last.
_KINDS = CheckpointError, FileExistsError, NotADirectoryError, OSError, TypeError, RuntimeError


def together(step: Callable[[], Any]) -> list[Any]:
    """Runs a step in every process, and returns all of their results, which JSON must take.

    If it raises in one process, it raises in all, so that none waits for a process that gave up.
    """
    if jax.process_count() == 1:
        return [step()]
    try:
        result = step()
    except Exception as error:
        kind = next((i for i, kind in enumerate(_KINDS) if isinstance(error, kind)), -1)
        details: list[object] = [f"{error} (in process {jax.process_index()})"]
        if isinstance(error, OSError) and error.errno:
            details = [error.errno, error.strerror, error.filename and str(error.filename)]
        _all_gather({"kind": kind, "details": details})
        raise
    reports = _all_gather({"result": result})
    for report in reports:
        if "kind" in report:
            raise _KINDS[report["kind"]](*report["details"])
    return [report["result"] for report in reports]


def in_first(step: Callable[[], Any]) -> Any:
    """``together``, for a step that only process 0 takes."""
    return together(step if jax.process_index() == 0 else lambda: None)[0]


def _all_gather(report: object) -> list[Any]:
    text = json.dumps(report).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    # Each length compiles a program, so it is rounded up. JSON ignores the spaces.
    padded = np.frombuffer(text.ljust(max(1024, 1 << longest.bit_length())), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]
