"""From a path to lines of text."""

import contextlib
import gzip
import io
import json
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from seqkit.recipes.errors import InputError


def embedded_splits(dev: Path | None, test: Path | None) -> list[Path]:
    """The embedded train, dev and test files, for a user who named none of the three."""
    if dev or test:
        raise InputError("--dev and --test need --train. Pass it too, or leave all three out.")
    folder = Path(__file__).parents[1] / "data" / "sentence_polarity"
    return [folder / f"{name}.tsv.gz" for name in ("train", "dev", "test")]


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """The lines of a text file, gzipped or not, each with its ending as a plain newline."""
    with reporting(path):
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise InputError("is a spreadsheet, zip or Parquet file. Save it as CSV or text.", path)
    return io.StringIO(decode(data, encoding, path), newline=None).readlines()


def decode(data: bytes, encoding: str | None, path: Path | str) -> str:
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
    except (EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError) as error:
        raise InputError(f"is damaged or cut short ({error}). Copy it again.", path) from None
    except OSError as error:
        raise InputError(f"{error.strerror}. Check the path.", error.filename or path) from None
