"""The checkpoint format: arrays written by Orbax, and a JSON manifest that names and checks them.

A checkpoint is a folder of numbered saves. Each save is written under a temporary name and renamed
once it is complete. Only then is an older save removed, so a readable one exists whenever the
process is killed. The layout is not that of Orbax's ``CheckpointManager``, because it must open in
every later release, and a newer or damaged save must be recognised before Orbax parses any of it.
"""

import contextlib
import errno
import hashlib
import json
import logging
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import jax
import numpy as np

from seqkit.checkpoint.migrations import renamed

if TYPE_CHECKING:
    import orbax.checkpoint as ocp

FORMAT_VERSION = 2

# The older save is kept for a reader that has already opened it, and in case the newer is damaged.
_KEPT_SAVES = 2
_SAVE = re.compile(r"save-(\d+)")
_DRAFT, _MANIFEST = "save-unfinished", "manifest.json"


class _ArrayEntry(TypedDict):
    name: str
    dtype: str
    shape: list[int]
    crc32: int


class Contents(TypedDict):
    """The body of a manifest. ``write`` adds the list of arrays."""

    options: dict[str, str]
    metadata: Any
    arrays: NotRequired[list[_ArrayEntry]]


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or too new, or does not match the template ``like``."""


def saves(folder: Path) -> list[Path]:
    """Returns the complete saves in a folder, oldest first."""
    found = (path for path in folder.glob("save-*") if _SAVE.fullmatch(path.name))
    return sorted(found, key=_number)


def write(folder: Path, arrays: dict[str, np.ndarray], contents: Contents) -> None:
    """Adds a save to a folder that the caller has locked."""
    listed = [
        {"name": name, "dtype": str(array.dtype), "shape": array.shape, "crc32": _crc(array)}
        for name, array in arrays.items()
    ]
    body = json.loads(json.dumps({**contents, "arrays": listed}))
    manifest = {"format_version": FORMAT_VERSION, "sha256": _digest(body), "body": body}
    draft = folder / _DRAFT
    if draft.exists():
        shutil.rmtree(draft)
    try:
        _write_draft(draft, arrays, manifest)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)  # Free the space, in case the disk is full.
        raise
    draft.rename(folder / f"save-{1 + max(map(_number, saves(folder)), default=0)}")
    for old in saves(folder)[:-_KEPT_SAVES]:
        shutil.rmtree(old)


def _write_draft(draft: Path, arrays: dict[str, np.ndarray], manifest: object) -> None:
    import orbax.checkpoint as ocp  # It takes seconds to import.

    # Orbax's threads do not stop cleanly when a write fails. Some mounts report no size at all.
    disk = shutil.disk_usage(draft.parent)
    if disk.total and disk.free < sum(array.nbytes for array in arrays.values()):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(draft.parent))
    draft.mkdir()
    # Orbax refuses empty arrays, so those are rebuilt from the manifest's shape and dtype.
    if filled := {str(i): array for i, array in enumerate(arrays.values()) if array.size}:
        with _as_os_error(draft.parent), _checkpointer() as checkpointer:
            checkpointer.save(draft.resolve() / "arrays", args=ocp.args.PyTreeSave(filled))
    with (draft / _MANIFEST).open("w") as file:
        json.dump(manifest, file)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def _as_os_error(folder: Path) -> Iterator[None]:
    """Converts TensorStore's ``ValueError`` for a failed write into an ``OSError``.

    It also silences the traceback that each of Orbax's threads would log.
    """

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    (logger := logging.getLogger("absl")).addFilter(has_no_traceback)
    try:
        yield
    except ValueError as error:
        if code := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(folder)) from error
        raise
    finally:
        logger.removeFilter(has_no_traceback)


def read(folder: Path) -> tuple[Path, Contents, dict[str, np.ndarray]]:
    """Reads and verifies a folder's newest save, or ``folder`` itself if it is a save."""
    while save := _newest(folder):
        try:
            contents = _read_manifest(save)
            return save, contents, _read_arrays(save, contents["arrays"])
        except CheckpointError:
            if save == _newest(folder):  # Otherwise a writer replaced it meanwhile, so retry.
                raise
    below = next((found.parent for found in sorted(folder.glob("*/save-[0-9]*"))), None)
    remedy = f"Did you mean {below}?" if below else "Check the path."
    raise CheckpointError(f"{folder} holds no checkpoint. {remedy}")


def _newest(folder: Path) -> Path | None:
    if found := saves(folder):
        return found[-1]
    return folder if _SAVE.fullmatch(folder.name) and folder.is_dir() else None


def _read_manifest(save: Path) -> Contents:
    try:
        manifest = json.loads((save / _MANIFEST).read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
        whole = newer or _digest(manifest["body"]) == manifest["sha256"]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise _damaged(save, "its manifest cannot be read") from error
    if newer:
        raise CheckpointError(
            f"{save} has format version {manifest['format_version']}, but this seqkit reads up "
            f"to {FORMAT_VERSION}. Upgrade seqkit."
        )
    if not whole:
        raise _damaged(save, "its manifest fails its checksum")
    body = manifest["body"]
    saved_as = manifest["format_version"], body["metadata"]
    body["options"] = {renamed(path, *saved_as): text for path, text in body["options"].items()}
    body["arrays"] = [{**a, "name": renamed(a["name"], *saved_as)} for a in body["arrays"]]
    return body


def _read_arrays(save: Path, listed: list[_ArrayEntry]) -> dict[str, np.ndarray]:
    """Reads the arrays that the manifest lists, and verifies each against its entry."""
    import orbax.checkpoint as ocp

    filled = [str(i) for i, entry in enumerate(listed) if all(entry["shape"])]
    wanted = {key: ocp.RestoreArgs(restore_type=np.ndarray) for key in filled}
    request = ocp.args.PyTreeRestore(restore_args=wanted)
    try:
        with _checkpointer() as checkpointer:
            found = checkpointer.restore(save.resolve() / "arrays", args=request) if filled else {}
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many types, even plain Exception.
        raise _damaged(save, "its arrays cannot be read") from error
    arrays = {}
    for i, entry in enumerate(listed):
        array = np.asarray(found.get(str(i), np.zeros(entry["shape"], entry["dtype"])))
        stored = str(array.dtype), list(array.shape), _crc(array)
        if stored != (entry["dtype"], entry["shape"], entry["crc32"]):
            raise _damaged(save, f"{entry['name']} fails its checksum")
        arrays[entry["name"]] = array
    return arrays


def _checkpointer() -> "ocp.Checkpointer":
    """Returns a checkpointer for this process alone, which waits for no other process."""
    import orbax.checkpoint as ocp

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(me, {me}, barrier_sync_key_prefix=f"seqkit{me}")
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _damaged(save: Path, cause: str) -> CheckpointError:
    earlier = [other for other in saves(save.parent) if _number(other) < _number(save)]
    otherwise = f", or remove it to fall back on {earlier[-1].name}" if earlier else ""
    return CheckpointError(f"{save} is damaged: {cause}. Copy it again{otherwise}.")


def _number(save: Path) -> int:
    return int(save.name.removeprefix("save-"))


def _crc(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes())


def _digest(body: Contents) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
