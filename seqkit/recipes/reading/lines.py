"""From a path to lines of text."""

import io
import json
from pathlib import Path

from seqkit.recipes.errors import InputError
from seqkit.recipes.reading import archives, files

_BLOCK = 1 << 20
_NOT_TEXT = {
    b"\xd0\xcf\x11\xe0": "a spreadsheet or a document",
    b"PAR1": "a Parquet file",
    b"%PDF-": "a PDF file",
    b"{\\rtf": "rich text (RTF)",
}


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """The lines of a text file, compressed or not, each with its ending as a plain newline."""
    path = archives.one_file(path)
    with files.reporting(path), archives.opened(path) as file:
        data = bytearray()
        while block := file.read(_BLOCK):
            if not data:
                _refuse_other_formats(block, path)
            data += block
            _refuse_long_line(data, path)
    return io.StringIO(decode(data, encoding, path), newline=None).readlines()


def _refuse_other_formats(start: bytes, path: Path) -> None:
    if archives.kind_of(start):
        raise InputError("is an archive within an archive or a pipe. Pass it as a file.", path)
    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InputError(f"is {kind}. Save it as CSV or plain text.", path)


def _refuse_long_line(data: bytearray, path: Path) -> None:
    """Looks at each line that ends in the newest block, or runs on past it."""
    newest = max(0, len(data) - _BLOCK)
    start = max(data.rfind(end, max(0, newest - files.MAX_LINE - 1), newest) for end in b"\n\r") + 1
    ends = [at for end in b"\n\r" if (at := data.find(end, newest)) >= 0]
    if min(ends, default=len(data)) - start > files.MAX_LINE:
        raise InputError(
            f"is longer than {files.MAX_LINE >> 20} MiB. Give each text a line of its own.",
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
