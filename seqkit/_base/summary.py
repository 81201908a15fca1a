"""Describes arrays by their types, so that printing a layer shows no numbers."""

import dataclasses
import math
from collections.abc import Mapping

import jax

from seqkit._base.arrays import is_weight_type

_LINE = 100


def summary(value: object) -> str:
    """Like ``repr``, with ``float32[3, 8]`` for an array at any depth, and functions by name."""
    if hasattr(value, "shape") and hasattr(value, "dtype") and not is_weight_type(value):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, dict):
        return _group("{", [f"{key!r}: {summary(item)}" for key, item in value.items()], "}")
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _record(value, dict(zip(value._fields, value, strict=True)))
    if isinstance(value, tuple | list):
        opening, closing = "[]" if isinstance(value, list) else "()"
        parts = list(map(summary, value))
        return _group(opening, _folded(parts) if all(map(_is_layer, value)) else parts, closing)
    if type(value).__repr__ is layer_repr:
        return _record(value, _fields(value))
    return getattr(value, "__name__", None) or repr(value)


def layer_repr(layer: object) -> str:
    """A ``__repr__`` that shows the shapes of the weights that a layer has, and its options.

    A model, which is a layer that holds others, ends with its number of parameters. A quantised or
    adapted matrix counts as the matrix that it stands for.
    """
    fields = _fields(layer)
    if not any(map(_is_layer, jax.tree.leaves(fields, _is_layer))):
        return _record(layer, fields)
    weights = [leaf for leaf in jax.tree.leaves(fields, is_weight_type) if hasattr(leaf, "shape")]
    return f"{_record(layer, fields)}  # {sum(math.prod(w.shape) for w in weights):,} parameters"


def leaf_types(tree: object) -> str:
    """The dtype and the shape of one step, for each leaf of values ``[rows, time, ...]``."""
    steps = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[2:], a.dtype), tree)
    return " ".join(summary(steps).replace("[]", "").split())


def _is_layer(value: object) -> bool:
    return hasattr(value, "zero_state")


def _fields(layer: object) -> dict[str, object]:
    if dataclasses.is_dataclass(layer):
        return {f.name: getattr(layer, f.name) for f in dataclasses.fields(layer) if f.repr}
    return vars(layer)


def _folded(parts: list[str]) -> list[str]:
    """Writes a run of equal parts as ``3 × a``, and of equal groups as ``3 × (a, b)``."""
    folded = []
    while parts:
        runs = [(_repeats(parts, size), size) for size in range(1, len(parts) // 2 + 1)]
        count, size = max((r for r in runs if r[0] > 1), key=math.prod, default=(1, 1))
        group = parts[0] if size == 1 else _group("(", _folded(parts[:size]), ")")
        folded.append(group if count == 1 else f"{count} × {group}")
        parts = parts[count * size :]
    return folded


def _repeats(parts: list[str], size: int) -> int:
    """How many times in a row the first ``size`` parts occur."""
    count = 1
    while parts[count * size : (count + 1) * size] == parts[:size]:
        count += 1
    return count


def _record(value: object, fields: Mapping[str, object]) -> str:
    parts = [f"{name}={summary(item)}" for name, item in fields.items() if item is not None]
    return _group(f"{type(value).__name__}(", parts, ")")


def _group(opening: str, parts: list[str], closing: str) -> str:
    """The parts on one line if they fit, and otherwise one part on each line."""
    line = opening + ", ".join(parts) + closing
    if len(line) <= _LINE and "\n" not in line:
        return line
    body = "".join(f"\n{part}," for part in parts).replace("\n", "\n  ")
    return f"{opening}{body}\n{closing}"
