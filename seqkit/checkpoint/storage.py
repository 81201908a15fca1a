"""Adds a save to a checkpoint, and reads one back, in one process or in many.

A checkpoint is a folder of numbered saves. Each save is written under a temporary name, and renamed
once every process has reported that its shards are on disk. Only then is an older save removed, so
a readable one exists whichever process is killed. The layout is not that of Orbax's
``CheckpointManager``, because it must open in every later release, and a newer or damaged save must
be recognised before Orbax parses any of it.
"""

import contextlib
import errno
import os
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Sharding

from seqkit._base import folders
from seqkit._base.arrays import AnyArray
from seqkit.checkpoint import checksums, manifests, processes, shards
from seqkit.checkpoint.manifests import CheckpointError, Contents, Entry, saves

T = TypeVar("T")

# The older save is kept for a reader that has already opened it, and in case the newer is damaged.
_KEPT_SAVES = 2
_DRAFT, _ARRAYS = "save-unfinished", "arrays"


class Save(NamedTuple):
    """One save, with its verified manifest."""

    path: Path
    contents: Contents


def spans_processes(sharding: Sharding | None) -> bool:
    """Whether an array with this sharding has shards that only another process can see."""
    return bool(sharding and not (sharding.is_fully_addressable or sharding.is_fully_replicated))


def write(folder: Path, arrays: dict[str, AnyArray], contents: Contents, overwrite: bool) -> None:
    """Adds a save to a folder, and lists the arrays in its manifest. Every process calls this."""
    draft, size = folder / _DRAFT, sum(array.nbytes for array in arrays.values())
    sharded = {name: a for name, a in arrays.items() if isinstance(a, jax.Array) and _in_shards(a)}
    with contextlib.ExitStack() as held:
        token = processes.in_first(lambda: held.enter_context(_drafting(folder, size, overwrite)))
        if not _is_shared(draft / token, sharded):
            arrays = arrays | {name: _gathered(array) for name, array in sharded.items()}
            sharded = {}

        def write_own() -> list[shards.Terms]:
            nonlocal arrays
            if jax.process_index() == 0:
                arrays = {n: a if n in sharded else np.asarray(a) for n, a in arrays.items()}
            # Orbax refuses empty arrays, so those are rebuilt from the manifest's shape and dtype.
            own = {
                str(i): array
                for i, (name, array) in enumerate(arrays.items())
                if array.size and (name in sharded or jax.process_index() == 0)
            }
            if own:
                shards.write(draft / _ARRAYS, own)
            return list(map(shards.terms, sharded.values()))

        terms = dict(zip(sharded, zip(*processes.together(write_own), strict=True), strict=True))

        def commit() -> None:
            listed = [_entry(name, array, terms.get(name)) for name, array in arrays.items()]
            if size:
                shards.merge(draft / _ARRAYS)
            manifests.write(draft, {**contents, "arrays": listed})
            (draft / token).unlink()
            draft.rename(manifests.next_save(folder))
            for old in saves(folder)[:-_KEPT_SAVES]:
                shutil.rmtree(old)

        processes.in_first(commit)


def _in_shards(array: jax.Array) -> bool:
    """Whether to write an array shard by shard. Of one that each process has whole, 0's counts."""
    if jax.process_count() > 1:
        return spans_processes(array.sharding)
    return not array.is_fully_replicated


@contextlib.contextmanager
def _drafting(folder: Path, size: int, overwrite: bool) -> Iterator[str]:
    """Holds the lock and an empty draft. Yields the name of a file that only this draft has."""
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file, but a checkpoint is a folder. Pass another.")
    with folders.locked(folder, wait=True):
        if not overwrite and saves(folder):
            raise FileExistsError(
                f"{folder} holds a checkpoint. Pass overwrite=True to replace it."
            )
        draft, token = folder / _DRAFT, uuid.uuid4().hex
        if draft.exists():
            shutil.rmtree(draft)
        # Orbax's threads do not stop cleanly when a write fails. Some mounts report no size at all.
        disk = shutil.disk_usage(folder)
        if disk.total and disk.free < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))
        try:
            (draft / _ARRAYS).mkdir(parents=True)
            (draft / token).touch()
            yield token
        except Exception:
            shutil.rmtree(draft, ignore_errors=True)  # Free the space, in case the disk is full.
            raise


def _is_shared(token: Path, sharded: dict[str, jax.Array]) -> bool:
    """Checks that the processes save the same shards, and returns whether all can write theirs."""
    tree = manifests.digest([(name, str(a.dtype), a.shape) for name, a in sharded.items()])
    trees, seen = zip(*processes.together(lambda: (tree, token.exists())), strict=True)
    if len(set(trees)) > 1:
        raise ValueError("tree differs between the processes. Pass the same sharded arrays in all.")
    if sharded and not all(seen):
        warnings.warn(
            f"Process {seen.index(False)} does not see process 0's {token.parents[1]}, so each "
            "sharded array is gathered whole. To avoid that, save to a shared file system.",
            stacklevel=4,
        )
    return all(seen)


def _gathered(array: jax.Array) -> AnyArray:
    whole = multihost_utils.process_allgather(array, tiled=True)
    return whole if jax.process_index() == 0 else array


def _entry(name: str, array: Any, terms: tuple[shards.Terms, ...] | None) -> Entry:
    crc32 = checksums.crc32(array) if terms is None else shards.crc32s(array, terms)[0]
    entry = Entry(name=name, dtype=str(array.dtype), shape=list(array.shape), crc32=crc32)
    return entry if terms is None else {**entry, "sharded": True}


def with_newest(folder: Path, use: Callable[[Save], T]) -> T:
    """Opens a folder's newest save, or ``folder`` itself if it is a save, and passes it on."""
    while path := manifests.newest(folder):
        try:
            return use(Save(path, manifests.read(path)))
        except CheckpointError:
            if path == manifests.newest(folder):  # Otherwise a writer replaced it, so retry.
                raise
    below = next((found.parent for found in sorted(folder.glob("*/save-[0-9]*"))), None)
    remedy = f"Did you mean {below}?" if below else "Check the path."
    raise CheckpointError(f"{folder} holds no checkpoint. {remedy}")


def read(save: Save, wanted: Mapping[str, Sharding | None]) -> dict[str, AnyArray]:
    """Reads arrays by name, each with its sharding, or with None whole and in NumPy.

    It verifies all but those that span processes, which need ``read_together``.
    """
    listed = {str(i): e for i, e in enumerate(save.contents["arrays"]) if e["name"] in wanted}
    filled = {key: wanted[entry["name"]] for key, entry in listed.items() if all(entry["shape"])}
    try:
        found = shards.read(save.path / _ARRAYS, filled) if filled else {}
    except (ImportError, MemoryError, PermissionError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many types, even plain Exception.
        raise manifests.damaged(save.path, "its arrays cannot be read") from error
    arrays = {}
    for key, entry in listed.items():
        array = found[key] if key in found else np.zeros(entry["shape"], entry["dtype"])
        if not isinstance(array, jax.Array):
            array = np.asarray(array)
            _require_intact(save, entry, array, [checksums.crc32(array)])
        elif not spans_processes(array.sharding):
            _require_intact(save, entry, array, shards.crc32s(array, [shards.terms(array)]))
        arrays[entry["name"]] = array
    return arrays


def read_together(step: Callable[[], tuple[Save, dict[str, AnyArray]]]) -> dict[str, AnyArray]:
    """Runs a step that calls ``read`` in every process, and verifies the arrays that span them."""
    found: list[Any] = []

    def read_own() -> tuple[str, dict[str, shards.Terms]]:
        save, arrays = found[:] = step()
        return manifests.digest(save.contents), {
            name: shards.terms(array)
            for name, array in arrays.items()
            if isinstance(array, jax.Array) and spans_processes(array.sharding)
        }

    digests, terms = zip(*processes.together(read_own), strict=True)
    save, arrays = found
    if len(set(digests)) > 1 or any(own.keys() != terms[0].keys() for own in terms):
        raise CheckpointError(
            f"The processes read different things from {save.path.parent}. "
            "Give all of them the same folder and the same `like`."
        )
    for entry in save.contents["arrays"]:
        if (name := entry["name"]) in terms[0]:
            crc32s = shards.crc32s(arrays[name], (own[name] for own in terms))
            _require_intact(save, entry, arrays[name], crc32s)
    return arrays


def _require_intact(save: Save, entry: Entry, array: AnyArray, crc32s: list[int]) -> None:
    stored = str(array.dtype), list(array.shape), set(crc32s)
    if stored != (entry["dtype"], entry["shape"], {entry["crc32"]}):
        raise manifests.damaged(save.path, f"{entry['name'] or 'its array'} fails its checksum")
