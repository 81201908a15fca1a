"""Labelled texts kept as one file each, in a folder for each class, as ``aclImdb`` has them."""

import functools
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any, cast

from seqkit.recipes.errors import InputError
from seqkit.recipes.reading import files
from seqkit.recipes.reading.columns import Example, example

_SPLITS = ("train", "dev", "test")


def read_class_folders(path: Path, split: str, encoding: str | None) -> list[Example]:
    """Reads ``[split/]class/*.txt`` from a folder, or in place from a tar archive."""
    with files.reporting(path):
        texts = {
            name: read() if name.parent.parent.name == split or _unsplit(name) else None
            for name, read in (_in_folder if path.is_dir() else _in_archive)(path)
            if _is_example(name)
        }
    if any(not _unsplit(name) for name in texts):
        texts = {name: data for name, data in texts.items() if name.parent.parent.name == split}
    if not texts:
        raise InputError(f"has no {split}/CLASS/*.txt or CLASS/*.txt. Check the path.", path)
    return [
        example(
            files.decode(data or b"", encoding, path / name), name.parent.name, path / name, None
        )
        for name, data in sorted(texts.items())
    ]


def _is_example(name: PurePath) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in name.parts)
    in_class = name.parent.name not in ("", "unsup", "aclImdb", *_SPLITS)
    return name.suffix.lower() == ".txt" and in_class and not hidden


def _unsplit(name: PurePath) -> bool:
    return name.parent.parent.name not in _SPLITS


def _in_folder(path: Path) -> Iterator[tuple[PurePath, Callable[[], bytes]]]:
    total = 0

    def read(file: Path) -> bytes:
        nonlocal total
        _refuse_long_text(file.stat().st_size, file)
        files.refuse_large(total := total + file.stat().st_size, path)
        return file.read_bytes()

    for file in filter(Path.is_file, path.rglob("*")):
        yield file.relative_to(path), functools.partial(read, file)


def _in_archive(path: Path) -> Iterator[tuple[PurePath, Callable[[], bytes]]]:
    """Reads the archive once, from front to back. Links are skipped, and nothing is extracted."""
    total = 0

    def read(member: tarfile.TarInfo) -> bytes:
        _refuse_long_text(member.size, f"{path}/{member.name}")
        return cast(IO[bytes], archive.extractfile(member)).read()

    with (
        files.opened(path) as stream,
        tarfile.open(fileobj=cast(Any, stream), mode="r|") as archive,
    ):
        for member in archive:
            files.refuse_large(total := total + member.size, path)
            if member.isfile():
                yield PurePosixPath(member.name), functools.partial(read, member)
        while stream.read(1 << 20):  # The compressor's checksum comes last.
            pass


def _refuse_long_text(size: int, path: Path | str) -> None:
    if size > files.MAX_LINE:
        problem = f"is longer than {files.MAX_LINE >> 20} MiB. Put one text in each file."
        raise InputError(problem, path)
