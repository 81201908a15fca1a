"""Migrates checkpoints from earlier format versions. So far, only names have changed."""

import re
from typing import Any

# Version 2 builds the lm recipe's residual stack from the public layers.
_BLOCKS_OF_VERSION_2 = [
    (r"(\['rnn'\]\.layers\[\d+\])", r"\1.layers[1]"),
    (r"(\['rnn'\])\.gain", r"\1.layers[{depth}].gain"),
    (r"^(\['carry'\]\[\d+\])", r"\1[1]"),
]


def renamed(path: str, version: int, metadata: Any) -> str:
    """Returns the current path of an array or option that an earlier ``version`` saved."""
    if version < 2 and isinstance(metadata, dict) and metadata.get("recipe") == "lm":
        options = metadata.get("options")
        if isinstance(options, dict) and options.get("cell") in ("mamba2", "deltanet"):
            for old, new in _BLOCKS_OF_VERSION_2:
                path = re.sub(old, new.format(depth=options.get("stacked_num")), path)
    return path


def dotted_nnx_path(path: str) -> str:
    """The path that version 0.1 gave a weight of ``to_nnx``, which it kept in one flat dict.

    ``['weights']['cells'][0]['bias']`` was ``['weights']['cells.0.bias']``. A user's own tree may
    have either form, so ``restore`` tries this only for a path that the checkpoint lacks.
    """
    head, weights, tail = path.rpartition("['weights']")
    keys = re.findall(r"\['?([^]']*)'?\]", tail)
    return f"{head}{weights}['{'.'.join(keys)}']{tail.rpartition(']')[2]}" if weights else path
