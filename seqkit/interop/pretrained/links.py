"""The mapping between seqkit's weights and a checkpoint's tensors, for reading and for writing.

A family builds a *plan*: a model whose weights are ``Link`` objects in place of arrays. Loading
replaces each link with the array that it reads, and saving uses the same links in reverse.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from seqkit._base.arrays import PyTree, wide

Rows: TypeAlias = slice | np.ndarray
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
_ALL = slice(None)


@dataclasses.dataclass(frozen=True, eq=False)
class Link:
    """A weight that is the concatenation of some rows of some tensors.

    A convolution's tensor, ``[channels, 1, window]``, loses its axis of size 1.

    Attributes:
        pieces: Each tensor's name, and the rows to take from it.
        transposed: Whether seqkit holds the transpose of the stored tensor.
        offset: Added to the stored values. The weight is then held in float32 or wider.
        scale: Multiplies the values after ``offset``, which must then be nonzero.
    """

    pieces: tuple[tuple[str, Rows], ...]
    transposed: bool = True
    offset: float = 0.0
    scale: float | np.ndarray = 1.0

    def __add__(self, other: "Link") -> "Link":
        return dataclasses.replace(self, pieces=self.pieces + other.pieces)

    def shape(self, shapes: Shapes) -> tuple[int, ...]:
        """The shape of the weight that ``read`` gives."""
        others = shapes[self.pieces[0][0]][1:]
        stored = sum(self._counts(shapes)), *(others[1:] if len(others) == 2 else others)
        return stored[::-1] if self.transposed else stored

    def read(self, tensor: Callable[[str], np.ndarray], dtype: DTypeLike | None) -> np.ndarray:
        """The weight on the host, in ``dtype``, or for None in the stored dtype."""
        parts = [tensor(name)[rows] for name, rows in self.pieces]
        stored = parts[0] if len(parts) == 1 else np.concatenate(parts)
        stored = stored[:, 0] if stored.ndim == 3 else stored
        stored = stored.T if self.transposed else stored
        dtype = np.dtype(stored.dtype if dtype is None else dtype)
        if self.offset:
            shifted = stored.astype(wide(dtype)) + self.offset
            return shifted * np.asarray(self.scale, shifted.dtype)
        with np.errstate(over="ignore"):
            weight = stored.astype(dtype, order="C", copy=False)
        if dtype == np.float16 and (np.isinf(weight) & np.isfinite(stored)).any():
            raise ValueError(
                f"{self.pieces[0][0]} has values too large for float16. "
                'Pass dtype="bfloat16" or "float32".'
            )
        return weight

    def write(self, weight: Array, shapes: Shapes, tensors: dict[str, np.ndarray]) -> None:
        """The inverse of ``read``. It adds any of its ``tensors`` that are not there yet."""
        (first, _), stored = self.pieces[0], np.asarray(weight)
        stored = stored.T if self.transposed else stored
        counts = self._counts(shapes)
        if len(stored) != sum(counts) or stored[0].size != np.prod(shapes[first][1:]):
            raise ValueError(
                f"The model's weight for {first} has shape {weight.shape}, which does not fit "
                f"{shapes[first]}. Save a model that has the sizes of the one in like. Only the "
                "vocabulary may grow, in the embedding and the head together."
            )
        if self.offset:
            stored = stored.astype(wide(stored.dtype))
            stored = stored / np.asarray(self.scale, stored.dtype) - self.offset
        parts = np.split(stored, np.cumsum(counts)[:-1])
        for (name, rows), part in zip(self.pieces, parts, strict=True):
            if name not in tensors:
                tensors[name] = np.empty(shapes[name], stored.dtype)
            tensors[name][rows] = part.reshape(-1, *shapes[name][1:])

    def _counts(self, shapes: Shapes) -> list[int]:
        return [len(np.arange(shapes[name][0])[rows]) for name, rows in self.pieces]


@dataclasses.dataclass(frozen=True)
class Names:
    """The tensors under a prefix. Its links are typed ``Any``, so that layers accept them.

    Attributes:
        shapes: The shapes of all of the checkpoint's tensors, or None to check none.
        prefix: Empty, or a module's path with a final dot.
    """

    shapes: Shapes | None = None
    prefix: str = ""

    def __truediv__(self, part: str | int) -> "Names":
        return Names(self.shapes, f"{self.prefix}{part}.")

    def require(self, **modules: tuple[int, ...]) -> None:
        """Checks the ``weight`` of each module against the shape that the config implies.

        Call this before computing anything whose cost depends on the config's sizes.
        """
        for module, expected in modules.items():
            self.require_tensor(f"{module}.weight", expected)

    def require_tensor(self, name: str, expected: tuple[int, ...]) -> None:
        if self.shapes is None:
            return
        if (name := self.prefix + name) not in self.shapes:
            raise ValueError(f"The checkpoint lacks {name}, which its configuration implies.")
        if self.shapes[name] != expected:
            raise ValueError(
                f"The checkpoint's tensors do not fit its configuration: {name} has shape "
                f"{self.shapes[name]}, but config.json implies {expected}. Correct its sizes."
            )

    def tensor(self, name: str, *rows: Rows, **options: Any) -> Any:
        return Link(tuple((self.prefix + name, each) for each in rows or [_ALL]), **options)

    def weight(self, module: str, *rows: Rows, **options: Any) -> Any:
        return self.tensor(f"{module}.weight", *rows, **options)

    def linear(self, field: str, module: str, bias: bool, *rows: Rows) -> dict[str, Any]:
        """The links for a layer's ``{field}_kernel`` and ``{field}_bias``."""
        return {
            f"{field}_kernel": self.weight(module, *rows),
            f"{field}_bias": self.tensor(f"{module}.bias", *rows) if bias else None,
        }


def used(plan: PyTree, shapes: Shapes, owner: str) -> set[str]:
    """The tensors that a plan reads. Each must exist, and each of its rows be read exactly once."""
    pieces = collections.defaultdict(list)
    for link in jax.tree.leaves(plan):
        for name, rows in link.pieces:
            pieces[name].append(rows)
    if missing := [name for name in pieces if not shapes.get(name) or 0 in shapes[name]]:
        raise ValueError(f"{owner} lacks {listed(missing)}, which its configuration implies.")
    for name, selections in pieces.items():
        every = np.arange(shapes[name][0])
        taken = [every[rows] if isinstance(rows, slice) else rows for rows in selections]
        if not np.array_equal(np.sort(np.concatenate(taken)), every):
            raise ValueError(
                f"{owner} has {len(every)} rows in {name}, which do not fit its configuration."
            )
    return set(pieces)


def listed(names: Iterable[str]) -> str:
    first, *others = names
    return f"{first} and {len(others)} more" if others else first
