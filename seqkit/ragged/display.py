"""Displays a ``Ragged``: its sequences as text, and its rows as a picture in Jupyter."""

import html
from collections.abc import Iterator

import jax
import numpy as np

from seqkit._base.arrays import PyTree
from seqkit._base.summary import layer_repr, leaf_types
from seqkit.ragged.base import RaggedBase

_PRINTED_SEQUENCES = 10
_DRAWN_ROWS = 24
_DRAWN_RUNS = 64  # The most sequences drawn in one row.
# In pixels: a row's greatest width, a slot's greatest width, and a row's height.
_WIDTH, _SLOT, _ROW = 760, 38, 24


def as_text(x: RaggedBase) -> str:
    """A headline and the first sequences, or the fields' types where the data cannot be read."""
    if not _readable(x):
        return layer_repr(x)
    ids, used = np.asarray(x.segment_ids), np.flatnonzero(np.asarray(x.segment_mask))
    values = jax.tree.map(np.asarray, x.values)
    lines = [_headline(x)]
    for i in used[:_PRINTED_SEQUENCES]:
        slots = np.flatnonzero(ids == i)
        row, start = divmod(slots[0], ids.shape[1]) if len(slots) else (0, 0)
        lines.append(
            f"  {i}: {_sequence(values, np.s_[row : row + 1, start : start + len(slots)])}"
        )
    if len(used) > _PRINTED_SEQUENCES:
        lines.append(f"  ... and {len(used) - _PRINTED_SEQUENCES:,} more")
    return "\n".join(lines)


def as_html(x: RaggedBase) -> str | None:
    """The first rows, with a colour for each sequence. None where the data cannot be read."""
    if not _readable(x):
        return None
    ids = np.asarray(x.segment_ids)
    (rows, time), shown = ids.shape, ids[:_DRAWN_ROWS]
    slot = min(_SLOT, _WIDTH / max(time, 1))
    shows_values = slot >= 28 and getattr(x.values, "ndim", None) == 2
    shapes = "".join(
        f'<g transform="translate(0 {r * _ROW})">'
        + "".join(_row(row, np.asarray(x.values)[r] if shows_values else None, slot))
        + "</g>"
        for r, row in enumerate(shown)
    )
    caption = _headline(x)
    if len(shown) < rows:
        caption += f". The first {len(shown)} rows:"
    return (
        f'<div><div style="font:12px monospace;margin-bottom:4px">{html.escape(caption)}</div>'
        f'<svg role="img" width="{time * slot + 44:.0f}" height="{len(shown) * _ROW}" '
        f'font-family="monospace" font-size="11" text-anchor="middle">{shapes}</svg></div>'
    )


def _readable(x: RaggedBase) -> bool:
    """False for tracers, JAX's placeholders, stacked batches, and deleted or remote arrays."""

    def is_local(leaf: object) -> bool:
        if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array):
            return isinstance(leaf, np.ndarray)
        plain = not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended)
        return plain and not leaf.is_deleted() and leaf.is_fully_addressable

    leaves = jax.tree.leaves(x.values)
    return (
        all(map(is_local, [x.segment_ids, x.segment_mask, *leaves]))
        and (x.segment_ids.ndim, x.segment_ids.dtype, x.segment_mask.dtype) == (2, "int32", bool)
        and all(leaf.shape[:2] == x.segment_ids.shape for leaf in leaves)
    )


def _headline(x: RaggedBase) -> str:
    ids, used = np.asarray(x.segment_ids), np.count_nonzero(np.asarray(x.segment_mask))
    fill = np.count_nonzero(ids >= 0) / max(ids.size, 1)
    spare = f" ({x.num_segments:,} ids)" if used < x.num_segments else ""
    return (
        f"Ragged: {_counted(used, 'sequence')}{spare} of {leaf_types(x.values)}, "
        f"in {_counted(len(ids), 'row')} of {ids.shape[1]:,}, {_percent(fill)} full"
    )


def _counted(count: int | np.integer, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _percent(share: float) -> str:
    """Rounded down, so that 100% means no padding at all."""
    return f"{int(share * 100 + 1e-9)}%"


class _Verbatim(str):
    __repr__ = str.__str__


def _sequence(values: PyTree, slots: tuple[slice, slice]) -> str:
    def steps(leaf: np.ndarray) -> _Verbatim:
        part = leaf[slots].reshape(-1, *leaf.shape[2:]) if leaf[slots].size else np.zeros(0)
        edge = 4 if part.ndim == 1 else 2 if part.ndim == 2 else 1
        text = np.array2string(
            part, precision=3, suppress_small=True, separator=", ", threshold=16, edgeitems=edge
        )
        text = " ".join(text.split()).replace("[ ", "[").replace(" ,", ",").replace(" ]", "]")
        return _Verbatim(f"{text} ({_counted(len(part), 'step')})" if "..." in text else text)

    return repr(jax.tree.map(steps, values))


def _row(ids: np.ndarray, values: np.ndarray | None, slot: float) -> Iterator[str]:
    """A grey bar for the padding, a box for each sequence on top of it, and the row's fill."""
    yield _box(0, len(ids) * slot, "#8883", "padding")
    edges = np.flatnonzero(np.diff(ids, prepend=-2, append=-2))
    starts, ends = (edge[ids[edges[:-1]] >= 0] for edge in (edges[:-1], edges[1:]))
    for start, end in zip(starts[:_DRAWN_RUNS], ends, strict=False):
        i, width = int(ids[start]), (end - start) * slot
        # Steps of the golden angle keep the hues of nearby ids far apart.
        colour = f"hsl({(210 + i * 137.508) % 360:.0f},65%,76%)"
        yield _box(start * slot, width, colour, f"sequence {i}: {_counted(end - start, 'step')}")
        if values is not None:
            yield from (
                _label((t + 0.5) * slot, _short(values[t], slot)) for t in range(start, end)
            )
        elif width > 7 * len(f"#{i}") + 4:
            yield _label(start * slot + width / 2, f"#{i}")
    if len(starts) > _DRAWN_RUNS:
        left, width = starts[_DRAWN_RUNS] * slot, (ends[-1] - starts[_DRAWN_RUNS]) * slot
        more = f"{len(starts) - _DRAWN_RUNS:,} more"
        yield _box(left, width, "#aab4c0", more)
        yield _label(left + width / 2, more if width > 7 * len(more) else "")
    fill = np.count_nonzero(ids >= 0) / max(len(ids), 1)
    yield _label(len(ids) * slot + 22, _percent(fill), "#888")


def _short(value: np.generic, slot: float) -> str:
    """The value in as many digits as fit the slot."""
    number = value.item()
    forms = (f"{number:.{n}g}" for n in (3, 2, 1)) if isinstance(number, float) else [str(number)]
    return next((text for text in forms if 7 * len(text) <= slot), "…")


def _box(left: float, width: float, colour: str, title: str) -> str:
    return (
        f'<rect x="{left:.1f}" width="{max(width - 1, width / 2):.1f}" height="{_ROW - 3}" rx="3" '
        f'fill="{colour}"><title>{title}</title></rect>'
    )


def _label(middle: float, text: str, colour: str = "#111") -> str:
    return f'<text x="{middle:.1f}" y="14.5" fill="{colour}" pointer-events="none">{text}</text>'
