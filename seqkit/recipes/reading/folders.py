"""Labelled texts kept as one file each, in a folder for each class, as ``aclImdb`` has them."""

import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath, PurePosixPath

from seqkit.recipes.errors import InputError
from seqkit.recipes.reading.columns import Example, example
from seqkit.recipes.reading.files import decode, reporting

_SPLITS = ("train", "dev", "test")


def read_class_folders(path: Path, split: str, encoding: str | None) -> list[Example]:
    """Reads ``[split/]class/*.txt`` from a folder, or in place from a tar archive."""
    with reporting(path):
        files = {
            name: read() if name.parent.parent.name == split or _unsplit(name) else None
            for name, read in (_in_folder if path.is_dir() else _in_archive)(path)
            if _is_example(name)
        }
    if any(not _unsplit(name) for name in files):
        files = {name: data for name, data in files.items() if name.parent.parent.name == split}
    if not files:
        raise InputError(f"has no {split}/CLASS/*.txt or CLASS/*.txt. Check the path.", path)
    return [
        example(decode(data or b"", encoding, path / name), name.parent.name, path / name, None)
        for name, data in sorted(files.items())
    ]


def _is_example(name: PurePath) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in name.parts)
    in_class = name.parent.name not in ("", "unsup", "aclImdb", *_SPLITS)
    return name.suffix.lower() == ".txt" and in_class and not hidden


def _unsplit(name: PurePath) -> bool:
    return name.parent.parent.name not in _SPLITS


def _in_folder(path: Path) -> Iterator[tuple[PurePath, Callable[[], bytes]]]:
    return ((file.relative_to(path), file.read_bytes) for file in path.rglob("*") if file.is_file())


def _in_archive(path: Path) -> Iterator[tuple[PurePath, Callable[[], bytes]]]:
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile() and (file := archive.extractfile(member)):
                yield PurePosixPath(member.name), file.read
