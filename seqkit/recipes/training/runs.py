"""A run's output folder: saving to it, and the checks before a run starts or resumes there."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock
import jax
import numpy as np
from jax.experimental import multihost_utils

from seqkit import checkpoint
from seqkit._base import folders
from seqkit._base.arrays import PyTree
from seqkit.checkpoint import Checkpoint, saves
from seqkit.recipes.errors import InputError
from seqkit.recipes.options import RunOptions, as_saved, flag
from seqkit.recipes.training import report
from seqkit.recipes.training.task import Metrics
from seqkit.recipes.writing import atomic_write

_CHECKPOINT, _METRICS = "checkpoint", "metrics.json"


@contextlib.contextmanager
def locked_output(options: RunOptions) -> Iterator[None]:
    """Locks the output folder, and checks that it is writable and that no run will be lost."""
    with contextlib.ExitStack() as held:
        if options.out is not None and not options.process_id:
            with _reporting(options.out):
                held.enter_context(folders.locked(options.out, wait=False))
                tempfile.TemporaryFile(dir=options.out).close()
            _refuse_earlier_run(options.out, options)
        yield


def _refuse_earlier_run(folder: Path, options: RunOptions) -> None:
    saved = bool(saves(folder / _CHECKPOINT))
    if options.overwrite or (options.resume and saved):
        return
    if saved or (folder / _METRICS).exists():
        resume = "--resume to continue it, " if saved else ""
        problem = f"holds a run. Pass {resume}--overwrite to replace it, or another --out."
        raise InputError(problem, folder)


def is_resuming(options: RunOptions) -> bool:
    return bool(options.resume and options.out and saves(options.out / _CHECKPOINT))


def open_run(folder: Path, recipe: str | None, *, required: bool) -> Checkpoint | None:
    """Opens a folder's latest checkpoint. If ``recipe`` is given, it must be from that recipe."""
    if not saves(folder / _CHECKPOINT):
        if required:
            raise InputError("holds no saved run. Pass the folder that was --out.", folder)
        return None
    saved = Checkpoint(folder / _CHECKPOINT)
    found = saved.metadata.get("recipe") if isinstance(saved.metadata, dict) else None
    if found is None:
        raise InputError("holds a checkpoint that no recipe saved. Use sk.restore.", folder)
    if recipe not in (None, found):
        raise InputError(f"holds a run of {found}, not of {recipe}. Run {found} on it.", folder)
    return saved


def require_same_options(saved: Checkpoint, options: RunOptions, folder: Path, remedy: str) -> None:
    kept = as_saved(type(options), saved.metadata["options"])
    for name, value in options.of_role("model").items():
        if (before := kept.get(name, value)) != value:
            was = f"without {flag(name)}" if before is None else f"with {flag(name)} {before}"
            raise InputError(f"was trained {was}, but now it is {value}. {remedy}", folder)


class Run:
    """Saves a run's checkpoints and metrics, if it has an output folder.

    Args:
        model: What the model needs besides its weights, such as its vocabulary, as JSON.
        data: Every split, encoded. A run can resume only on the same data.
        fixed: Named arrays that the model needs but training does not change.
    """

    def __init__(
        self,
        recipe: str,
        options: RunOptions,
        model: Mapping[str, list[str]],
        data: PyTree,
        fixed: Mapping[str, np.ndarray] | None = None,
    ):
        self.options, self._fixed = options, fixed or {}
        if options.out is None:
            report.log(options, "The model will not be saved, since there is no --out.")
        self._metadata = {
            "recipe": recipe,
            "options": {**options.of_role("model"), **options.of_role("data")},
            "model": model,
            "data": options.out and _digest(model, data),
        }

    def resumed(self) -> Checkpoint | None:
        """Returns the checkpoint to resume from, or None if the run starts from scratch."""
        folder = self.options.out
        if folder is None or not self.options.resume:
            return None
        saved = open_run(folder, str(self._metadata["recipe"]), required=False)
        _require_seen_by_all(saved, folder)
        if saved:
            remedy = "Leave it out to resume, or start anew with --overwrite."
            require_same_options(saved, self.options, folder, remedy)
            if saved.metadata["data"] != self._metadata["data"]:
                problem = "was trained on other data. Pass the same files, or use --overwrite."
                raise InputError(problem, folder)
        else:
            report.log(self.options, f"{folder} holds no save yet, so this run starts afresh.")
        return saved

    def save(self, tree: PyTree, progress: Metrics) -> None:
        if (folder := self.options.out) is None:
            return
        with _reporting(folder):
            tree, metadata = {**tree, **self._fixed}, {**self._metadata, **progress}
            checkpoint.save(folder / _CHECKPOINT, tree, metadata=metadata, overwrite=True)
            if not self.options.process_id:
                # Any metrics file is from an earlier run.
                (folder / _METRICS).unlink(missing_ok=True)

    def finish(self, metrics: Metrics) -> None:
        if (folder := self.options.out) is None or self.options.process_id:
            return
        record = json.dumps({**metrics, "options": vars(self.options)}, indent=2, default=str)
        with _reporting(folder), atomic_write(folder / _METRICS) as draft:
            draft.write_text(record + "\n")


def _require_seen_by_all(saved: Checkpoint | None, folder: Path) -> None:
    """Checks that all processes resume from the same point, or their weights would diverge."""
    if jax.process_count() > 1:
        position = (len(saved.metadata["history"]), saved.metadata["step"]) if saved else (-1, -1)
        if (multihost_utils.process_allgather(np.array(position, np.int32)) != [position]).any():
            problem = "is not the same for every process. Put it where all of them can read it."
            raise InputError(problem, folder)


def _digest(model: Mapping[str, list[str]], data: PyTree) -> str:
    digest = hashlib.sha256(json.dumps(model, sort_keys=True).encode())
    for leaf in jax.tree.leaves(data):
        digest.update(np.asarray(leaf, "<i4").tobytes() + b"\xff" * 4)
    return digest.hexdigest()


@contextlib.contextmanager
def _reporting(folder: Path) -> Iterator[None]:
    try:
        yield
    except filelock.Timeout:
        problem = "is in use by a run that is still going. Stop that, or pass another --out."
        raise InputError(problem, folder) from None
    except OSError as error:
        problem = f"cannot be written to ({error.strerror or error}). Free space, or change --out."
        raise InputError(problem, folder) from None
