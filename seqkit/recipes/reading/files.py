"""From a path to lines of text."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import json
import lzma
import re
import sys
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seqkit.recipes.errors import InputError

# Both are in bytes, after decompression. All of IMDB has 130 MB, and its longest review 14 kB.
MAX_LINE = 16 << 20
MAX_BYTES = 1 << 30

_BLOCK = 1 << 20
_COMPRESSIONS: dict[bytes, Any] = {rb"\x1f\x8b": gzip, rb"BZh\d1AY&SY": bz2, rb"\xfd7zXZ": lzma}


def embedded_splits(dev: Path | None, test: Path | None) -> list[Path]:
    """The embedded train, dev and test files, for a user who named none of the three."""
    if dev or test:
        raise InputError("--dev and --test need --train. Pass it too, or leave all three out.")
    folder = Path(__file__).parents[1] / "data" / "sentence_polarity"
    return [folder / f"{name}.tsv.gz" for name in ("train", "dev", "test")]


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """The lines of a text file, compressed or not, each with its ending as a plain newline."""
    with reporting(path), opened(path) as file:
        data = bytearray()
        while block := file.read(_BLOCK):
            if not data and block.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
                problem = "is a spreadsheet, zip or Parquet file. Save it as CSV or text."
                raise InputError(problem, path)
            data += block
            _refuse_long_line(data, path)
    return io.StringIO(decode(data, encoding, path), newline=None).readlines()


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Bounded]:
    """A file's bytes, or standard input's for "-", decompressed as they are read."""
    with contextlib.ExitStack() as stack:
        file: Any = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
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


def is_tar(path: Path) -> bool:
    with opened(path) as file:
        return file.read(512)[257:263] in (b"ustar\0", b"ustar ")


def _refuse_long_line(data: bytearray, path: Path) -> None:
    """Looks at each line that ends in the newest block, or runs on past it."""
    newest = max(0, len(data) - _BLOCK)
    start = max(data.rfind(end, max(0, newest - MAX_LINE - 1), newest) for end in b"\n\r") + 1
    ends = [at for end in b"\n\r" if (at := data.find(end, newest)) >= 0]
    if min(ends, default=len(data)) - start > MAX_LINE:
        raise InputError(
            f"is longer than {MAX_LINE >> 20} MiB. Put each text or sentence on a line of its own.",
            path,
            1 + max(data.count(end, 0, start) for end in b"\n\r"),
        )


def decode(data: bytes | bytearray, encoding: str | None, path: Path | str) -> str:
    """Decodes as ``encoding``, or else as whichever of UTF-8, -16 and -32 the first bytes show."""
    encoding = encoding or json.detect_encoding(data)
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"--encoding {encoding} is unknown. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        raise InputError(
            f"byte {error.object[error.start]:#x} is not {error.encoding}. Save the file as "
            "UTF-8, or name its encoding, as in --encoding cp1252.",
            path,
            io.StringIO(before, newline=None).read().count("\n") + 1,
        ) from None


@contextlib.contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Turns a failure to open or decompress ``path`` into an ``InputError``."""
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, tarfile.TarError) as error:
        raise InputError(f"is damaged or cut short ({error}). Copy it again.", path) from None
    except OSError as error:
        raise InputError(
            f"{error.strerror or error}. Check the path.", error.filename or path
        ) from None
