"""Size limits on input, in bytes after decompression. For scale, all of IMDB is 130 MB."""

from pathlib import Path

from seqkit.recipes.errors import InputError

MAX_LINE, MAX_BYTES = 16 << 20, 1 << 30


def refuse_large(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        remedy = "Train on a part of it, or stream it through sk.stream in a loop of your own."
        raise InputError(f"holds more than {MAX_BYTES >> 20:,} MiB of text. {remedy}", path)


def refuse_long(size: int, path: Path, line: int | None = None) -> None:
    if size > MAX_LINE:
        remedy = f"Give each text a {'line' if line else 'file'} of its own."
        raise InputError(f"is longer than {MAX_LINE >> 20} MiB. {remedy}", path, line)
