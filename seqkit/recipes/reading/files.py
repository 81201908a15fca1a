"""From a path to bytes: decompressing, the limits on size, and what a failure is called."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from seqkit.recipes.errors import InputError

# Both are in bytes, after decompression. All of IMDB has 130 MB, and its longest review 14 kB.
MAX_LINE = 16 << 20
MAX_BYTES = 1 << 30

_COMPRESSIONS: dict[bytes, Any] = {rb"\x1f\x8b": gzip, rb"BZh\d1AY&SY": bz2, rb"\xfd7zXZ": lzma}
_DAMAGE = (
    *(EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, tarfile.TarError),
    *(zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError),  # zipfile raises all three.
)


def embedded_splits(dev: Path | None, test: Path | None) -> list[Path]:
    """The embedded train, dev and test files, for a user who named none of the three."""
    if dev or test:
        raise InputError("--dev and --test need --train. Pass it too, or leave all three out.")
    folder = Path(__file__).parents[1] / "data" / "sentence_polarity"
    return [folder / f"{name}.tsv.gz" for name in ("train", "dev", "test")]


@contextlib.contextmanager
def opened(path: Path, within: IO[bytes] | None = None) -> Iterator[Bounded]:
    """A file's bytes, or standard input's for "-", decompressed as they are read.

    Args:
        within: Where the bytes come from, if ``path`` is in an archive.
    """
    with contextlib.ExitStack() as stack:
        file: Any = within
        if file is None:
            file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
        file = file if hasattr(file, "peek") else io.BufferedReader(file)
        start = file.peek(10)
        for magic, module in _COMPRESSIONS.items():
            if re.match(magic, start):
                file = stack.enter_context(module.open(file))
        yield Bounded(file, path)


class Bounded:
    """A stream that raises once more than ``MAX_BYTES`` have come out of it."""

    def __init__(self, file: Any, path: Path) -> None:
        self._file, self._path, self._count = file, path, 0

    def read(self, size: int) -> bytes:
        block = self._file.read(size)
        self._count += len(block)
        refuse_large(self._count, self._path)
        return block


def refuse_large(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"holds more than {MAX_BYTES >> 20:,} MiB of text, the most that a recipe reads. "
            "Train on a part of it, or stream it through sk.batches in a loop of your own.",
            path,
        )


@contextlib.contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Turns a failure to open or decompress ``path`` into an ``InputError``."""
    try:
        yield
    except _DAMAGE as error:
        raise InputError(f"is damaged or cut short ({error}). Copy it again.", path) from None
    except OSError as error:
        raise InputError(
            f"{error.strerror or error}. Check the path.", error.filename or path
        ) from None
