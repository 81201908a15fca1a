"""A checkpoint's numbered saves, and the JSON manifest that names and checks a save's arrays."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from seqkit.checkpoint.migrations import renamed

FORMAT_VERSION = 2

_SAVE = re.compile(r"save-(\d+)")
_MANIFEST = "manifest.json"


class Entry(TypedDict):
    """One array. Its CRC-32 is that of the whole, even if it was saved in shards."""

    name: str
    dtype: str
    shape: list[int]
    crc32: int
    sharded: NotRequired[bool]


class Contents(TypedDict):
    """The body of a manifest."""

    options: dict[str, str]
    metadata: Any
    arrays: list[Entry]


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or too new, or does not match the template ``like``."""


def saves(folder: Path) -> list[Path]:
    """Returns the complete saves in a folder, oldest first."""
    found = (path for path in folder.glob("save-*") if _SAVE.fullmatch(path.name))
    return sorted(found, key=_number)


def newest(folder: Path) -> Path | None:
    """Returns a folder's newest save, or ``folder`` itself if it is a save."""
    if found := saves(folder):
        return found[-1]
    return folder if _SAVE.fullmatch(folder.name) and folder.is_dir() else None


def next_save(folder: Path) -> Path:
    return folder / f"save-{1 + max(map(_number, saves(folder)), default=0)}"


def write(save: Path, contents: Contents) -> None:
    body = json.loads(json.dumps(contents))
    with (save / _MANIFEST).open("w") as file:
        json.dump({"format_version": FORMAT_VERSION, "sha256": digest(body), "body": body}, file)
        file.flush()
        os.fsync(file.fileno())


def read(save: Path) -> Contents:
    """Reads and verifies a save's manifest, and brings the paths in it up to date."""
    try:
        manifest = json.loads((save / _MANIFEST).read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
        whole = newer or digest(manifest["body"]) == manifest["sha256"]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise damaged(save, "its manifest cannot be read") from error
    if newer:
        raise CheckpointError(
            f"{save} has format version {manifest['format_version']}, but this seqkit reads up "
            f"to {FORMAT_VERSION}. Upgrade seqkit."
        )
    if not whole:
        raise damaged(save, "its manifest fails its checksum")
    body = manifest["body"]
    saved_as = manifest["format_version"], body["metadata"]
    body["options"] = {renamed(path, *saved_as): text for path, text in body["options"].items()}
    body["arrays"] = [{**a, "name": renamed(a["name"], *saved_as)} for a in body["arrays"]]
    return body


def damaged(save: Path, cause: str) -> CheckpointError:
    if not save.exists():
        return CheckpointError(f"{save} has been removed. Open {save.parent} again.")
    earlier = [other for other in saves(save.parent) if _number(other) < _number(save)]
    otherwise = f", or remove it to fall back on {earlier[-1].name}" if earlier else ""
    return CheckpointError(f"{save} is damaged: {cause}. Copy it again{otherwise}.")


def digest(body: object) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _number(save: Path) -> int:
    return int(save.name.removeprefix("save-"))
