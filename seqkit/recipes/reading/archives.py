"""Files, folders and archives alike, read in place: ``data.zip/train.csv`` is a path."""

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
_SMALL = 1 << 16
_OFFICE_FILES = {"[Content_Types].xml", "mimetype", "Index/Document.iwa"}

Openers = Iterator[tuple[Path, Callable[[], Any]]]


def files(path: Path, wanted: Callable[[Path], bool] = bool) -> Iterator[tuple[Path, bytes]]:
    """The files at or under a path, but for hidden ones, and links within an archive."""
    total = 0
    with reporting(path):
        for name, opened in _near(path):
            parts = name.relative_to(path).parts if name.is_relative_to(path) else (".",)
            if wanted(name) and not any(part.startswith((".", "__MACOSX")) for part in parts):
                with opened() as file:
                    content = file.read(_SMALL)  # A read first reserves all that it asks for.
                    content += file.read(limits.MAX_BYTES) if len(content) == _SMALL else b""
                limits.refuse_large(total := total + len(content), path)
                yield name, content


def only_file(path: Path, otherwise: str = "") -> tuple[Path, bytes]:
    """The name and the bytes of the one file at or under a path. ``otherwise`` is a remedy."""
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
    except Exception as error:  # Each decompressor has errors of its own.
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{error.strerror}. Check the path.", error.filename or path) from None
        raise InputError(f"is damaged or cut short ({error}). Copy it again.", path) from None


def _near(path: Path) -> Openers:
    """Every file of the folder that ``path`` is, or of the archive that it is or is in."""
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
            # With any other method, Python puts no bound on what one read may expand to.
            if entry.flag_bits & _ENCRYPTED or entry.compress_type > zipfile.ZIP_DEFLATED:
                raise InputError("has a password or an unusual compression. Unzip it.", path)
            if not entry.flag_bits & _UTF8_NAME:  # macOS writes UTF-8 without saying so.
                with contextlib.suppress(UnicodeError):
                    entry.filename = entry.filename.encode("cp437").decode("utf-8")
            if not entry.is_dir() and entry.external_attr >> 28 != 0o12:  # That is a link.
                yield _inside(path, entry.filename), functools.partial(archive.open, entry)


def _inside(archive: Path, name: str) -> Path:
    return archive / name.replace("\\", "/").lstrip("/")
