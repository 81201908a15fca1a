"""Plain text for a language model."""

import zlib
from collections.abc import Sequence
from pathlib import Path

from seqkit.recipes.errors import InputError
from seqkit.recipes.reading.lines import read_lines
from seqkit.recipes.reading.splits import embedded

_HELD_OUT_SHARE = 20


def read_corpus(files: Sequence[Path | None], encoding: str | None) -> dict[str, list[str]]:
    """The lines of "train", "dev" and "test". A missing split is cut from the end of train."""
    train, dev, test = files
    if train is None:
        # The embedded files list one class and then the other. Sorting by a hash mixes them.
        return {
            name: sorted((item.text for item in items), key=lambda text: zlib.crc32(text.encode()))
            for name, items in embedded(dev, test).items()
        }
    lines = _filled_lines(train, encoding)
    share, held = max(1, len(lines) // _HELD_OUT_SHARE), {}
    for name, path in (("test", test), ("dev", dev)):
        if path is None:
            lines, held[name] = lines[:-share], lines[-share:]
        else:
            held[name] = _filled_lines(path, encoding)
    if not lines:
        raise InputError("has too few lines to hold any out. Pass --dev and --test.", train)
    return {"train": lines, "dev": held["dev"], "test": held["test"]}


def _filled_lines(path: Path, encoding: str | None) -> list[str]:
    if not (lines := [line for line in read_lines(path, encoding)[1] if line.strip()]):
        raise InputError("holds no text. Pass a file with a sentence on each line.", path)
    return lines
