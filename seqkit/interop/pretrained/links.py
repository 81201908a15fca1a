"""Where each of our weights lies among a checkpoint's tensors, for reading and for writing.

A family builds a model whose weights are ``Link`` objects. That one plan serves both directions.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from seqkit._base.arrays import PyTree, wide

Rows: TypeAlias = slice | np.ndarray
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
_ALL = slice(None)


@dataclasses.dataclass(frozen=True, eq=False)
class Link:
    """A weight that is some rows of some tensors, one below another.

    Attributes:
        pieces: Each tensor's name, and its rows.
        turned: Whether we hold it transposed, with a convolution's axis of 1 left out.
        offset: What we add to it. The sum is held in float32 or wider.
    """

    pieces: tuple[tuple[str, Rows], ...]
    turned: bool = True
    offset: float = 0.0

    def __add__(self, other: "Link") -> "Link":
        return dataclasses.replace(self, pieces=self.pieces + other.pieces)

    def read(self, tensor: Callable[[str], np.ndarray], dtype: DTypeLike | None) -> Array:
        parts = [tensor(name)[rows] for name, rows in self.pieces]
        whole = parts[0] if len(parts) == 1 else np.concatenate(parts)
        whole = whole[:, 0] if whole.ndim == 3 else whole
        whole, dtype = whole.T if self.turned else whole, whole.dtype if dtype is None else dtype
        if self.offset:
            return jnp.asarray(whole.astype(wide(dtype)) + self.offset)
        # Waiting keeps copies from piling up.
        return jnp.asarray(whole.astype(dtype, order="C", copy=False)).block_until_ready()

    def write(self, weight: Array, shapes: Shapes, tensors: dict[str, np.ndarray]) -> None:
        """Undoes ``read``, making the ``tensors`` that are not there yet."""
        whole = np.asarray(weight - self.offset if self.offset else weight)
        whole, (first, _) = whole.T if self.turned else whole, self.pieces[0]
        counts = [len(np.arange(shapes[name][0])[rows]) for name, rows in self.pieces]
        if len(whole) != sum(counts) or whole[0].size != np.prod(shapes[first][1:]):
            raise ValueError(
                f"The model's weight for {first} has shape {weight.shape}, which does not fit "
                f"{shapes[first]}. Save a model that has the sizes of the one in like."
            )
        parts = np.split(whole, np.cumsum(counts)[:-1])
        for (name, rows), part in zip(self.pieces, parts, strict=True):
            if name not in tensors:
                tensors[name] = np.empty(shapes[name], whole.dtype)
            tensors[name][rows] = part.reshape(-1, *shapes[name][1:])


@dataclasses.dataclass(frozen=True)
class Names:
    """The tensors under a prefix. It makes links, which are ``Any`` so that layers take them."""

    prefix: str = ""

    def __truediv__(self, part: str | int) -> "Names":
        return Names(f"{self.prefix}{part}.")

    def tensor(self, name: str, *rows: Rows, **options: Any) -> Any:
        return Link(tuple((self.prefix + name, each) for each in rows or [_ALL]), **options)

    def weight(self, module: str, *rows: Rows, **options: Any) -> Any:
        return self.tensor(f"{module}.weight", *rows, **options)

    def linear(self, ours: str, module: str, bias: bool, *rows: Rows) -> dict[str, Any]:
        """A layer's ``{ours}_kernel`` and ``{ours}_bias``."""
        return {
            f"{ours}_kernel": self.weight(module, *rows),
            f"{ours}_bias": self.tensor(f"{module}.bias", *rows) if bias else None,
        }


def used(plan: PyTree, shapes: Shapes, owner: str) -> set[str]:
    """The tensors that a plan reads. Each must be there, and each of its rows read just once."""
    pieces = [piece for link in jax.tree.leaves(plan) for piece in link.pieces]
    names = dict.fromkeys(name for name, _ in pieces)
    if missing := [name for name in names if not shapes.get(name)]:
        raise ValueError(f"{owner} lacks {listed(missing)}, which its configuration implies.")
    for name in names:
        count, own = shapes[name][0], [rows for other, rows in pieces if other == name]
        taken = [np.arange(count)[rows] if isinstance(rows, slice) else rows for rows in own]
        if not np.array_equal(np.sort(np.concatenate(taken)), np.arange(count)):
            raise ValueError(f"{owner} has {count} rows in {name}, against its configuration.")
    return set(names)


def listed(names: Iterable[str]) -> str:
    first, *others = names
    return f"{first} and {len(others)} more" if others else first
