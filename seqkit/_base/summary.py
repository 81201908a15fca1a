"""Describes arrays by their types, so that printing a layer shows no numbers."""

import dataclasses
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
        return _group(opening, list(map(summary, value)), closing)
    return getattr(value, "__name__", None) or repr(value)


def layer_repr(layer: object) -> str:
    """A ``__repr__`` that shows the shapes of the weights that a layer has, and its options."""
    if dataclasses.is_dataclass(layer):
        names = [field.name for field in dataclasses.fields(layer) if field.repr]
        return _record(layer, {name: getattr(layer, name) for name in names})
    return _record(layer, vars(layer))


def leaf_types(tree: object) -> str:
    """The dtype and the shape of one step, for each leaf of values ``[rows, time, ...]``."""
    steps = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[2:], a.dtype), tree)
    return " ".join(summary(steps).replace("[]", "").split())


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
