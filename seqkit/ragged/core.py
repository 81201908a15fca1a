"""The batch of variable-length sequences that every operation takes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks
from seqkit._base.arrays import (
    PyTree,
    as_int32,
    flatten_slots,
    grid,
    is_concrete,
    is_symbolic,
    mark_invalid,
    select,
)
from seqkit._base.stand_ins import map_where
from seqkit.ragged import alignment, arithmetic, cuts, display, formats, guards, layout
from seqkit.ragged.base import RaggedBase, checked_values
from seqkit.ragged.sharding import on_every_device

_FIELDS = ("values", "segment_ids", "segment_mask")


@dataclasses.dataclass(frozen=True, eq=False)
class Ragged(RaggedBase, arithmetic.Operators):
    """Variable-length sequences in a fixed shape: a padded array plus segment ids.

    A row holds one sequence or several, each contiguous, with padding anywhere around them.
    Result ``i`` of any operation belongs to sequence ``i``, whatever the layout. A layout
    that breaks these rules is an error. Under ``jit``, the sequences that it breaks become NaN.

    ``+``, ``-``, ``*``, ``/``, ``**``, ``@``, ``abs``, the comparisons, ``&``, ``|``, ``^`` and
    ``~`` work on every step, as ``map`` does. The other operand is a batch with the same lengths,
    a number, or an array that broadcasts against one step. ``bool(x)`` is an error.

    Attributes:
        values: An array ``[rows, time, ...]``, or a pytree of such arrays.
        segment_ids: int32 ``[rows, time]``. The sequence that each slot belongs to, numbered
            from 0 across the whole batch, or -1 for padding.
        segment_mask: bool ``[num_segments]``. Which ids are in use. An empty sequence is in use.

    Examples:
        >>> sk.Ragged([[5, 6, 7, 0]], [[0, 0, 2, -1]], [True, True, True, False])
        Ragged: 3 sequences (4 ids) of int32, in 1 row of 4, 75% full
          0: [5, 6]
          1: []
          2: [7]
    """

    def __post_init__(self) -> None:
        ids = checks.integers("segment_ids", self.segment_ids)
        in_use = checks.flags("segment_mask", self.segment_mask)
        if ids.ndim != 2 or in_use.ndim != 1:
            raise ValueError(
                f"segment_ids has shape {ids.shape} and segment_mask {in_use.shape}. "
                "Pass [rows, time] and [num_segments]."
            )
        values = checked_values("values", self.values, ids)
        if is_concrete((ids, in_use)):
            layout.validate(np.asarray(ids).astype(np.int64), np.asarray(in_use))
            ids = ids.astype(np.int32)
        else:
            ids = as_int32(ids)
            values = mark_invalid(layout.slots_of(layout.broken(ids, in_use), ids), values)
        leaves = values, jnp.asarray(ids), jnp.asarray(in_use)
        self.__dict__.update(zip(_FIELDS, leaves, strict=True))

    def __repr__(self) -> str:
        return display.as_text(self)

    def _repr_html_(self) -> str | None:
        return display.as_html(self)

    @staticmethod
    def from_padded(
        values: PyTree,
        lengths: ArrayLike | Sequence[int] | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> Ragged:
        """Wraps a batch with one sequence in each row.

        Under ``jit``, a row becomes NaN if its length is out of range, or if its mask has a gap or
        a value other than 0 or 1.

        Args:
            values: ``[rows, time, ...]``. With no lengths or mask, every slot is a step.
            lengths: ``[rows]``, for padding on the right.
            mask: ``[rows, time]``, true at real steps, for padding on either side.

        Examples:
            >>> x = sk.Ragged.from_padded([[0, 1, 2], [3, 4, 5]], mask=[[0, 1, 1], [1, 1, 1]])
            >>> x.segment_ids.tolist()
            [[-1, 0, 0], [1, 1, 1]]
        """
        if lengths is not None and mask is not None:
            raise ValueError("Both lengths and mask were given. Pass only one of them.")
        values, (rows, time) = _with_axes("values", values, "rows", "time")
        if mask is not None:
            ids, bad = formats.ids_from_mask(mask, rows, time)
        else:
            xp = jnp if is_symbolic(rows, time) else np
            steps = xp.full(rows, time) if lengths is None else lengths
            ids, bad = formats.ids_from_lengths(steps, rows, time)
        return _wrapped("values", values, ids, jnp.ones(rows, bool), bad, source=(lengths, mask))

    @staticmethod
    def from_packed(values: PyTree, row_segment_ids: ArrayLike, *, max_per_row: int) -> Ragged:
        """Wraps rows packed by Grain or MaxText, which number from 1 within each row.

        Sequence ``k`` of row ``r`` gets the id ``r * max_per_row + k - 1``. Ids with no steps
        are unused. Under ``jit``, a row with invalid ids becomes NaN.

        Args:
            values: ``[rows, time, ...]``.
            row_segment_ids: ``[rows, time]``, with 0 for padding.
            max_per_row: The most sequences that a row may hold.

        Examples:
            >>> x = sk.Ragged.from_packed([[5, 6], [7, 0]], [[1, 2], [1, 0]], max_per_row=2)
            >>> x.segment_mask.tolist()
            [True, True, True, False]
        """
        max_per_row = checks.integer("max_per_row", max_per_row)
        values, (rows, time) = _with_axes("values", values, "rows", "time")
        ids, bad = formats.ids_from_packed(row_segment_ids, rows, time, max_per_row)
        in_use = layout.lengths(ids, rows * max_per_row) > 0
        return _wrapped("values", values, ids, in_use, bad, source=row_segment_ids)

    @staticmethod
    def from_offsets(flat_values: PyTree, offsets: ArrayLike | Sequence[int]) -> Ragged:
        """Wraps sequences that lie end to end, as in a Paddle LoD tensor.

        The result is one long row, which suits pooling. A recurrence on the scan back end is
        faster on many short rows, so for that, use ``Ragged.from_padded(*x.to_padded())`` or
        ``sk.pack(sk.unpack(x))`` first. Under ``jit``, invalid offsets make every step NaN.

        Args:
            flat_values: ``[steps, ...]``.
            offsets: Where each sequence starts, followed by ``steps``.

        Examples:
            >>> sk.Ragged.from_offsets(jnp.ones((7, 3, 4)), [0, 2, 5, 7]).lengths.tolist()
            [2, 3, 2]
        """
        flat_values, (total,) = _with_axes("flat_values", flat_values, "steps")
        ids, bad = formats.ids_from_offsets(offsets, total)
        values = jax.tree.map(lambda leaf: leaf[None], flat_values)
        count = np.shape(offsets)[0] - 1
        in_use = (
            jnp.ones(count, bool) if is_symbolic(count) else jax.device_put(np.ones(count, bool))
        )
        return _wrapped("flat_values", values, ids, in_use, bad, source=offsets)

    def map(self, function: Callable[..., PyTree], *others: Ragged) -> Ragged:
        """Applies a function to every step, with the same step of each of the other batches.

        This is the safe way to do arithmetic. Unlike with ``x.values``, the layouts may differ,
        and padding reaches no value and no gradient, not even that of the function's own weights.

        Args:
            function: Takes one step of each batch. Steps and the result may be pytrees.
            *others: Batches with the same lengths. A different length is an error, or under ``jit``
                makes that sequence NaN.

        Returns:
            Sequences laid out like this batch, zero at padding.

        Examples:
            >>> x = sk.pack([[1.0, 3.0], [2.0]])
            >>> x.map(jnp.divide, sk.expand(sk.pool(x, "sum"), x)).values.tolist()
            [[0.25, 0.75], [1.0, 0.0]]
        """
        guards.require_ragged("x", self)
        parts = [
            alignment.laid_out_like(f"others[{i}]", x, "x", self) for i, x in enumerate(others)
        ]
        try:
            values = map_where(function, self.mask, *(x.values for x in (self, *parts)))
        except Exception as error:
            if type(error).__name__ != "TraceContextError":  # Flax need not be imported.
                raise
            raise TypeError(
                "function is a Flax module that draws random numbers or changes its variables, but "
                "map needs a pure function. For dropout use sk.dropout, or call it on x.values."
            ) from error
        return guards.mark_broken(self.with_values(values), self, *parts)

    @on_every_device
    def to_row(self) -> Ragged:
        """The same sequences with the rows joined into one, ``[1, rows * time, ...]``."""
        joined = flatten_slots((self.values, self.segment_ids))
        return assemble(*jax.tree.map(lambda leaf: leaf[None], joined), self.segment_mask)

    @on_every_device
    def to_padded(self, time: int | None = None) -> tuple[PyTree, Array]:
        """Gives each id a row of its own, padded with zeros on the right.

        Args:
            time: The width of the result: by default the longest length, or under ``jit`` the
                batch's own width. A longer sequence is an error, or under ``jit`` becomes NaN.

        Returns:
            Values ``[num_segments, time, ...]`` and lengths ``[num_segments]``.

        Examples:
            >>> sk.pack([[1, 2], [3]]).to_padded()[0].tolist()
            [[1, 2], [3, 0]]
        """
        guards.require_ragged("x", self)
        lengths = self.lengths
        if time is None:
            known = is_concrete(lengths)
            time = int(lengths.max(initial=0)) if known else self.segment_ids.shape[1]
        time = checks.integer("time", time, minimum=0)
        checks.in_range("lengths", lengths, time + 1, f"That is over time={time}. Raise time.")
        ids, positions = grid(self.num_segments, time)
        return mark_invalid(
            (lengths > time) | (lengths < 0), alignment.steps_at(self, ids, positions)
        ), lengths

    def to_packed(self) -> tuple[PyTree, Array]:
        """The values, zero at padding, and ids that count from 1 within each row.

        This is the format of Grain and MaxText. It numbers sequences by position, so the original
        ids and any empty sequences are lost.
        """
        guards.require_ragged("x", self)
        count = jnp.cumsum(layout.starts(self.segment_ids), axis=1, dtype=jnp.int32)
        return select(self.mask, guards.mark_broken(self, self).values), jnp.where(
            self.mask, count, 0
        )

    @on_every_device
    def to_offsets(self) -> tuple[PyTree, np.ndarray]:
        """The sequences in use, end to end in id order, and their offsets.

        The shape depends on the ids, so they must be concrete. The values may be traced.

        Examples:
            >>> flat, offsets = sk.pack([[1], [], [2, 3]]).to_offsets()
            >>> flat.tolist(), offsets.tolist()
            ([1, 2, 3], [0, 1, 1, 3])
        """
        if not is_concrete((self.segment_ids, self.segment_mask)):
            raise TypeError(
                "The segment ids are traced, but the result's shape depends on them. "
                "Call this outside jit, or use to_padded."
            )
        guards.require_ragged("x", self)
        ids = np.asarray(self.segment_ids).ravel()
        slots = np.argsort(ids, kind="stable")[np.count_nonzero(ids < 0) :]
        lengths = np.bincount(ids[slots], minlength=self.num_segments)
        offsets = np.cumsum(np.append(0, lengths[np.asarray(self.segment_mask)]))
        return jax.tree.map(lambda a: a.take(slots, axis=0), flatten_slots(self.values)), offsets


def assemble(*fields: Any) -> Ragged:
    """A ``Ragged`` with no checks, for fields known to be right and for JAX's placeholders."""
    x = object.__new__(Ragged)
    x.__dict__.update(zip(_FIELDS, fields, strict=True))
    return x


def _with_axes(name: str, values: PyTree, *axes: str) -> tuple[PyTree, tuple[int, ...]]:
    """Returns the values as arrays of their own dtypes, and the sizes of the shared first axes."""
    values = checks.arrays(name, values, narrow=False)
    shape = next((leaf.shape for leaf in jax.tree.leaves(values)), ())
    if len(shape) < len(axes):
        raise ValueError(f"{name} has shape {shape}. Pass [{', '.join(axes)}, ...].")
    checks.leading(name, values, shape[: len(axes)], ", ".join(axes))
    return values, shape[: len(axes)]


def _wrapped(
    name: str, values: PyTree, ids: Array, in_use: Array, bad: Array, *, source: object
) -> Ragged:
    """The batch, with NaN in the ``bad`` rows. A concrete ``source`` of the ids has none."""
    x = assemble(checked_values(name, values, ids), ids, in_use)
    return x if is_concrete(source) else guards.mark_invalid_slots(x, bad[:, None])


def _flatten(x: Ragged) -> tuple[tuple[PyTree, Array, Array], cuts.Origin]:
    origin = cuts.Origin(x.segment_ids, x.segment_mask, x._cut)
    return (x.values, x.segment_ids, x.segment_mask), origin


def _flatten_with_keys(x: Ragged) -> tuple[list[tuple[Hashable, PyTree]], cuts.Origin]:
    fields, origin = _flatten(x)
    return list(zip(map(jax.tree_util.GetAttrKey, _FIELDS), fields, strict=True)), origin


def _unflatten(origin: cuts.Origin, fields: Iterable[PyTree]) -> Ragged:
    x = assemble(*fields)
    if cut := origin.cut_into(x.segment_ids, x.segment_mask):
        x.__dict__["_cut"] = cut
    return x


jax.tree_util.register_pytree_with_keys(Ragged, _flatten_with_keys, _unflatten, _flatten)
