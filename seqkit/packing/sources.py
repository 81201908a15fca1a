"""Reads other libraries' data sets a few examples at a time, without importing those libraries."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from seqkit.packing.arrow import ArrowExamples
from seqkit.packing.containers import ExampleCopier, is_arrow
from seqkit.packing.sequences import Example
from seqkit.ragged import Ragged

READ_SIZE = 256


class Indexed(NamedTuple):
    """A data set that can be read in any order."""

    size: int
    take: Callable[[list[int]], dict[int, Example]]
    """Reads the examples at those indices, except any that Grain has filtered out."""


def require_examples(name: str, data: object) -> None:
    readable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if (
        isinstance(data, Mapping | str | Ragged)
        or (hasattr(data, "groupby") and hasattr(data, "columns"))
        or not readable
    ):
        remedy = "For a table with a row for each step, use sk.from_table."
        if isinstance(data, Mapping):
            remedy = "Of several splits, pick one. " + remedy
        raise TypeError(
            f"{name} is a {type(data).__name__}. Pass a list or a data set, one item per example. "
            + remedy
        )


def indexed(data: Any) -> Indexed | None:
    """Random access to a data set, or None if it can only be iterated."""
    if comes_from(data, "polars") and hasattr(data, "to_arrow"):
        data = data.to_arrow()
    copied, filters = ExampleCopier(), comes_from(data, "grain")

    def reading(read: Callable[[list[int]], Iterable[Example]]) -> Indexed:
        def take(chosen: list[int]) -> dict[int, Example]:
            pairs = zip(chosen, read(chosen), strict=True)
            return {i: copied(item) for i, item in pairs if item is not None or not filters}

        return Indexed(len(data), take)

    if _is_plain_hugging_face(data) and hasattr(data, "__len__"):
        view = data.with_format("arrow", columns=data.format["columns"])
        return reading(lambda chosen: ArrowExamples(view[chosen].combine_chunks()))
    data = ArrowExamples(data) if is_arrow(data) else data
    # PyTorch's iterable data sets inherit a __getitem__, and pandas' reads labels.
    misleading = hasattr(data, "iloc") or "IterableDataset" in (
        c.__name__ for c in type(data).__mro__
    )
    if misleading or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        return None
    return reading(lambda chosen: (data[i] for i in chosen))


def is_stored(data: Any) -> bool:
    """Whether examples are better read again for each batch than all kept in memory."""
    if isinstance(data, list | tuple):
        first = jax.tree.leaves(
            data[:1],
            is_leaf=lambda node: isinstance(node, list) and bool(node) and np.isscalar(node[0]),
        )
        return any(isinstance(leaf, np.memmap) for leaf in first)
    known = is_arrow(data) or _is_plain_hugging_face(data) or comes_from(data, "grain", "polars")
    return known or isinstance(data, np.memmap) or not isinstance(data, Iterable)


def iterated(data: Any) -> Iterator[Example]:
    """Iterates over a data set with no random access. An Arrow record batch yields its rows."""
    if _is_plain_hugging_face(data):
        view = data.with_format("arrow")
        view.set_epoch(data.epoch)
        data = view.iter(READ_SIZE)
    copied = ExampleCopier()
    for item in data:
        rows = is_arrow(item) and hasattr(item, "column_names")
        yield from map(copied, ArrowExamples(item) if rows else [item])


def listed(name: str, data: Any) -> list[Example]:
    """Every example, in order."""
    require_examples(name, data)
    if isinstance(data, list | tuple):
        return list(map(ExampleCopier(), data))
    return [example for _, example in numbered(data, None)]


def numbered(data: Any, seed: int | None) -> Iterator[tuple[int, Example]]:
    """Each example with its index in the data set, shuffled if the data set has random access."""
    if (source := indexed(data)) is None:
        yield from enumerate(iterated(data))
        return
    for start in range(0, source.size, READ_SIZE):
        places = np.arange(start, min(start + READ_SIZE, source.size), dtype=np.uint64)
        chosen = (places if seed is None else _shuffled(places, source.size, seed)).tolist()
        yield from source.take(chosen).items()


def _shuffled(places: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Where a random permutation of ``range(size)`` sends each index, in constant memory.

    A Feistel network permutes the numbers of ``2 * bits`` bits. It is applied again to any result
    that lands out of range (cycle walking).
    """
    bits = max(-(-size.bit_length() // 2), 3)
    keys = np.random.default_rng(seed).integers(2**63, size=6, dtype=np.uint64)
    places, outside = places.copy(), np.ones(len(places), bool)
    while outside.any():
        left, right = np.divmod(places[outside], np.uint64(1 << bits))
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> 32)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (64 - bits))
        places[outside] = (left << bits) | right
        outside = places >= size
    return places


def comes_from(data: object, *packages: str) -> bool:
    return any(kind.__module__.partition(".")[0] in packages for kind in type(data).__mro__)


def _is_plain_hugging_face(data: Any) -> bool:
    """Whether it is a Hugging Face data set with no transform, whose columns can be read."""
    if not comes_from(data, "datasets") or not hasattr(data, "with_format"):
        return False
    return getattr(data, "format", {}).get("type") != "custom"
