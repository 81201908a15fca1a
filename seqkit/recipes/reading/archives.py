"""Tar and zip archives, read in place as if they were folders: ``data.zip/train.csv`` is a path."""

import contextlib
import functools
import glob
import itertools
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple, cast

from seqkit.recipes.errors import InputError, quoted
from seqkit.recipes.reading import files

_NAMES_SHOWN = 5
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800  # Flags of a zip file's entry.
_OFFICE_FILES = {"[Content_Types].xml", "mimetype", "Index/Document.iwa"}


class Member(NamedTuple):
    """A file in a folder or an archive. It can be opened only until the next one is asked for."""

    path: Path
    size: int
    open: Callable[[], Any]


def kind_of(start: bytes) -> str | None:
    """Which archive, if any, begins with these 512 bytes."""
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    return "tar" if start[257:263] in (b"ustar\0", b"ustar ") else None


def members(path: Path) -> Iterator[Member]:
    """The files at or under a path, but for hidden ones, and links within an archive."""
    for member in _enclosing(path) or _in_folder(path):
        if member.path.is_relative_to(path):
            parts = member.path.relative_to(path).parts
            if not any(part.startswith((".", "__MACOSX")) for part in parts):
                yield member


def is_collection(path: Path) -> bool:
    """Whether this is a folder, or an archive of several files."""
    with files.reporting(path):
        return path.is_dir() or (bool(_enclosing(path)) and len(_first_files(path)) > 1)


def one_file(path: Path, otherwise: str = "") -> Path:
    """The only file in a folder or archive, or else ``path``. ``otherwise`` is a second remedy."""
    with files.reporting(path):
        if not (path.is_dir() or _enclosing(path)):
            return path
        found = _first_files(path)
    if not found:
        raise InputError("is empty or missing. Check the path.", path)
    if len(found) > 1:
        names = ", ".join(quoted(file.relative_to(path).as_posix(), 60) for file in found)
        remedy = f"Name one, as in {quoted(found[0], 200)}.{otherwise}"
        raise InputError(f"holds several files, such as {names}. {remedy}", path)
    return found[0]


@contextlib.contextmanager
def opened(path: Path) -> Iterator[files.Bounded]:
    """``files.opened``, for what ``one_file`` returned."""
    if (archive := _enclosing(path)) is None:
        with files.opened(path) as file:
            yield file
        return
    member = next(member for member in archive if member.path == path)
    with member.open() as within, files.opened(path, within) as file:
        yield file
    for _ in archive:  # The checksum of a compressed tar comes last.
        pass


def _first_files(path: Path) -> list[Path]:
    return [member.path for member in itertools.islice(members(path), _NAMES_SHOWN)]


def _enclosing(path: Path) -> Iterator[Member] | None:
    """Every file of the archive that ``path`` is, or is in."""
    archive = next((above for above in (path, *path.parents) if above.is_file()), None)
    if archive is None or str(path) == "-":
        return None
    with files.opened(archive) as file:
        kind = kind_of(file.read(512))
    return {"tar": _in_tar, "zip": _in_zip}[kind](archive) if kind else None


def _in_folder(path: Path) -> Iterator[Member]:
    """Unlike ``rglob``, this follows links to folders."""
    for name in sorted(glob.iglob("**", root_dir=path, recursive=True)):
        if (file := path / name).is_file():
            yield Member(file, file.stat().st_size, functools.partial(open, file, "rb"))


def _in_tar(path: Path) -> Iterator[Member]:
    """Reads once, from front to back."""
    total = 0
    with (
        files.opened(path) as stream,
        tarfile.open(fileobj=cast(Any, stream), mode="r|") as archive,
    ):
        for entry in archive:
            files.refuse_large(total := total + entry.size, path)
            if entry.isfile():
                content = functools.partial(archive.extractfile, entry)
                yield Member(_inside(path, entry.name), entry.size, content)
        while stream.read(1 << 20):
            pass


def _in_zip(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        if _OFFICE_FILES & set(archive.namelist()):
            raise InputError("is a spreadsheet or a document. Save it as CSV or text.", path)
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
        files.refuse_large(sum(entry.file_size for entry in entries), path)
        for entry in entries:
            # With any other method, Python puts no bound on what one read may expand to.
            plain = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            if entry.flag_bits & _ENCRYPTED or not plain:
                raise InputError("has a password or an unusual compression. Unzip it.", path)
            if entry.external_attr >> 28 != 0o12:  # That is a link.
                content = functools.partial(archive.open, entry)
                yield Member(_inside(path, _zip_name(entry)), entry.file_size, content)


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS writes names in UTF-8 without saying so, and Python then reads them as cp437."""
    if not entry.flag_bits & _UTF8_NAME:
        with contextlib.suppress(UnicodeError):
            return entry.filename.encode("cp437").decode("utf-8")
    return entry.filename


def _inside(archive: Path, name: str) -> Path:
    relative = PurePath(name.replace("\\", "/"))
    return archive / relative.relative_to(relative.anchor)
