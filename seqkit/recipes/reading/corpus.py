"""Plain text for a language model."""

import zlib
from pathlib import Path

from seqkit.recipes.errors import InputError
from seqkit.recipes.reading.files import embedded_splits
from seqkit.recipes.reading.labelled import read_labelled
from seqkit.recipes.reading.lines import read_lines

_HELD_OUT_SHARE = 20


def read_corpus(
    train: Path | None, dev: Path | None, test: Path | None, encoding: str | None
) -> dict[str, list[str]]:
    """The lines of "train", "dev" and "test". A missing split is cut from the end of train."""
    if train is None:
        paths = embedded_splits(dev, test)
        # The embedded files list one class and then the other. Sorting by a hash mixes them.
        texts = ([item.text for item in read_labelled(path)] for path in paths)
        mixed = (sorted(lines, key=lambda line: zlib.crc32(line.encode())) for lines in texts)
        return dict(zip(("train", "dev", "test"), mixed, strict=True))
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
    lines = [line for line in read_lines(path, encoding) if line.strip()]
    if not lines:
        raise InputError("holds no text. Pass a file with a sentence on each line.", path)
    return lines
