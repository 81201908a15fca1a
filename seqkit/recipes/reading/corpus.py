"""Reads plain text for the language model recipe."""

import zlib
from collections.abc import Sequence
from pathlib import Path

from seqkit.recipes.errors import InputError
from seqkit.recipes.reading.lines import read_lines
from seqkit.recipes.reading.splits import bundled_splits

_HOLD_OUT_ONE_IN = 20


def read_corpus(files: Sequence[Path | None], encoding: str | None) -> dict[str, list[str]]:
    """Returns the lines of each split. A missing dev or test set is cut from the end of train."""
    train, dev, test = files
    if train is None:
        # The bundled files list one class and then the other. Sorting by a hash mixes them.
        return {
            name: sorted((item.text for item in items), key=lambda text: zlib.crc32(text.encode()))
            for name, items in bundled_splits(dev, test).items()
        }
    lines = _nonblank_lines(train, encoding)
    share, held = max(1, len(lines) // _HOLD_OUT_ONE_IN), {}
    for name, path in (("test", test), ("dev", dev)):
        if path is None:
            lines, held[name] = lines[:-share], lines[-share:]
        else:
            held[name] = _nonblank_lines(path, encoding)
    if not lines:
        raise InputError("has too few lines to hold any out. Pass --dev and --test.", train)
    return {"train": lines, "dev": held["dev"], "test": held["test"]}


def _nonblank_lines(path: Path, encoding: str | None) -> list[str]:
    if not (lines := [line for line in read_lines(path, encoding)[1] if line.strip()]):
        raise InputError("holds no text. Pass a file with a sentence on each line.", path)
    return lines
