"""Reads files from folders and archives without extracting them.

A path may lead into an archive, as in ``data.zip/train.csv``.
"""

import contextlib
import functools
import glob
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from seqkit.recipes.errors import InputError, quoted
from seqkit.recipes.reading import limits

_ENCRYPTED, _UTF8_NAME = 0x1, 0x800  # Flags of a zip file's entry.
_FIRST_READ = 1 << 16
_OFFICE_FILES = {"[Content_Types].xml", "mimetype", "Index/Document.iwa"}

Openers = Iterator[tuple[Path, Callable[[], Any]]]


def files(path: Path, wanted: Callable[[Path], bool] = bool) -> Iterator[tuple[Path, bytes]]:
    """Yields the name and bytes of each file at or under a path.

    Hidden files, and links within an archive, are skipped.
    """
    total = 0
    with reporting(path):
        for name, opened in _openers(path):
            parts = name.relative_to(path).parts if name.is_relative_to(path) else (".",)
            if wanted(name) and not any(part.startswith((".", "__MACOSX")) for part in parts):
                with opened() as file:
                    # read(n) allocates n bytes up front, so try a small read first.
                    content = file.read(_FIRST_READ)
                    content += file.read(limits.MAX_BYTES) if len(content) == _FIRST_READ else b""
                limits.refuse_large(total := total + len(content), path)
                yield name, content


def only_file(path: Path, otherwise: str = "") -> tuple[Path, bytes]:
    """Returns the name and bytes of the only file at or under a path.

    If there are several, ``otherwise`` is appended to the error as another remedy.
    """
    if (first := next(found := files(path), None)) is None:
        raise InputError("is empty or missing. Check the path.", path)
    if second := next(found, None):
        names = " and ".join(quoted(name.relative_to(path), 60) for name, _ in (first, second))
        remedy = f"Name one, as in {quoted(first[0], 200)}.{otherwise}"
        raise InputError(f"holds several files, such as {names}. {remedy}", path)
    return first


@contextlib.contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Turns a failure to open or decompress ``path`` into an ``InputError``."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each decompressor raises its own exception types.
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{error.strerror}. Check the path.", error.filename or path) from None
        raise InputError(f"is damaged or cut short ({error}). Copy it again.", path) from None


def _openers(path: Path) -> Openers:
    """Lists every file in the folder ``path``, or in the archive that ``path`` names or enters."""
    outer = next((above for above in (path, *path.parents) if above.is_file()), None)
    if str(path) == "-":
        yield path, lambda: contextlib.nullcontext(sys.stdin.buffer)
    elif path.is_dir():  # Unlike rglob, this follows links to folders.
        under = (path / name for name in sorted(glob.iglob("**", root_dir=path, recursive=True)))
        yield from ((file, functools.partial(open, file, "rb")) for file in under if file.is_file())
    elif outer and tarfile.is_tarfile(outer):
        yield from _in_tar(outer)
    elif outer and zipfile.is_zipfile(outer):
        yield from _in_zip(outer)
    else:
        yield path, functools.partial(open, path, "rb")


def _in_tar(path: Path) -> Openers:
    with tarfile.open(path) as archive:
        for entry in archive:
            limits.refuse_large(entry.offset_data + entry.size, path)
            if entry.isfile():
                yield _inside(path, entry.name), functools.partial(archive.extractfile, entry)
        archive.fileobj.read(1 << 20)  # The checksum of a compressed tar comes last.


def _in_zip(path: Path) -> Openers:
    with zipfile.ZipFile(path) as archive:
        if _OFFICE_FILES & set(archive.namelist()):
            raise InputError("is a spreadsheet or a document. Save it as CSV or text.", path)
        limits.refuse_large(sum(entry.file_size for entry in archive.infolist()), path)
        for entry in archive.infolist():
            # For other compression methods, zipfile does not limit how much one read may expand.
            if entry.flag_bits & _ENCRYPTED or entry.compress_type > zipfile.ZIP_DEFLATED:
                raise InputError("has a password or an unusual compression. Unzip it.", path)
            if not entry.flag_bits & _UTF8_NAME:  # macOS writes UTF-8 without saying so.
                with contextlib.suppress(UnicodeError):
                    entry.filename = entry.filename.encode("cp437").decode("utf-8")
            # 0o12 marks a symbolic link.
            if not entry.is_dir() and entry.external_attr >> 28 != 0o12:
                yield _inside(path, entry.filename), functools.partial(archive.open, entry)


def _inside(archive: Path, name: str) -> Path:
    return archive / name.replace("\\", "/").lstrip("/")
