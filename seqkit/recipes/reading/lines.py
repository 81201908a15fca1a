"""Decompresses and decodes a file into lines of text."""

import io
import json
from pathlib import Path

from seqkit.recipes.errors import InputError
from seqkit.recipes.reading import archives, limits

_AS_TEXT = "Save it as CSV or plain text."


def read_lines(path: Path, encoding: str | None = None, remedy: str = "") -> tuple[Path, list[str]]:
    """Returns the name and lines of the only file at or under a path, with newlines normalised."""
    from xopen import xopen

    path, content = archives.only_file(path, remedy)
    with archives.reporting(path), xopen(io.BytesIO(content), "rb", threads=0) as file:
        limits.refuse_large(len(data := file.read(limits.MAX_BYTES + 1)), path)
    for number, line in enumerate(data.splitlines(), 1):
        limits.refuse_long(len(line), path, number)
    if "\0\0" in (text := decode(data, encoding, path))[:512] or text.startswith("{\\rtf"):
        raise InputError(f"is binary, rich text or a nested archive. {_AS_TEXT}", path)
    return path, io.StringIO(text, newline=None).readlines()


def decode(data: bytes, encoding: str | None, path: Path) -> str:
    encoding = encoding or json.detect_encoding(data)  # UTF-8, -16 or -32
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"--encoding {encoding} is unknown. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace").encode()
        problem = f"byte {error.object[error.start]:#x} is not {error.encoding}. Name the encoding,"
        remedy = f"as in --encoding cp1252. Is it a spreadsheet, Parquet or PDF? {_AS_TEXT}"
        raise InputError(f"{problem} {remedy}", path, len((before + b".").splitlines())) from None
