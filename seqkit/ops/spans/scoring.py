"""Precision, recall and F1 over whole spans, as the CoNLL shared tasks define them."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import as_index, mark_invalid, take
from seqkit.ops.lookup import require_ids
from seqkit.ops.pooling import pool
from seqkit.ops.spans.schemes import OUTSIDE, Tag, find_spans, parsed, strict_scheme
from seqkit.ragged import Ragged, laid_out_like, layout, mark_broken
from seqkit.ragged.sharding import by_rows


@dataclasses.dataclass(frozen=True)
class SpanScores:
    """How well spans were found. A span is correct only if its type and both ends match.

    Attributes:
        precision: The share of predicted spans that are correct, or 0 if there are none.
        recall: The share of true spans that were found, or 0 if there are none.
        f1: Their harmonic mean.
        support: How many true spans there are.
        by_type: The same for each type that is true or predicted somewhere.
    """

    precision: float
    recall: float
    f1: float
    support: int
    by_type: dict[str, SpanScores] = dataclasses.field(repr=False)

    @classmethod
    def from_counts(cls, counts: ArrayLike, *, tags: Sequence[str]) -> SpanScores:
        """Adds up what ``span_counts`` gave for these ``tags``, over any leading axes."""
        types, found = _types(parsed(tags)), np.asarray(counts, np.float64)
        if found.shape[-2:] != (len(types), 3):
            raise ValueError(
                f"counts has shape {found.shape}, but tags has {len(types)} types. Pass the "
                "result of sk.span_counts for the same tags."
            )
        if np.isnan(found).any():
            raise ValueError("counts holds NaN. Find the tag out of range, or the broken layout.")
        return _scores(dict(zip(types, found.sum(tuple(range(found.ndim - 2))), strict=True)))


def span_f1(
    true: Iterable[Sequence[str]],
    predicted: Iterable[Sequence[str]],
    *,
    strict: bool = False,
    scheme: str | None = None,
) -> SpanScores:
    """Scores lists of tags against each other, on the host. For ids, see ``span_counts``.

    Args:
        true: For each sequence, its tags' names, in any scheme that ``find_spans`` reads.
        predicted: The predicted tags, with the same lengths.
        strict: Counts only the spans that are written as the scheme demands, on both sides.
        scheme: The scheme for strict reading, as in ``allowed_transitions``.

    Examples:
        >>> sk.span_f1([["B-PER", "I-PER", "B-LOC"]], [["B-PER", "O", "B-LOC"]])
        SpanScores(precision=0.5, recall=0.5, f1=0.5, support=2)
    """
    if isinstance(true, Ragged) or isinstance(predicted, Ragged):
        raise TypeError("span_f1 takes lists of tags' names. For a Ragged, use sk.span_counts.")
    true, predicted = list(true), list(predicted)
    if len(true) != len(predicted):
        sizes = f"true has {len(true)} sequences, but predicted has {len(predicted)}"
        raise ValueError(f"{sizes}. Pass one prediction for each.")
    scheme = strict_scheme(
        (tag for tags in (*true, *predicted) for tag in parsed(tags)), strict, scheme
    )
    read = functools.partial(find_spans, strict=strict, scheme=scheme)
    counts: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(3))
    for i, (true_tags, predicted_tags) in enumerate(zip(true, predicted, strict=True)):
        wanted, found = set(read(true_tags)), set(read(predicted_tags))
        if len(true_tags) != len(predicted_tags):
            raise ValueError(
                f"true[{i}] has {len(true_tags)} tags, but predicted[{i}] has "
                f"{len(predicted_tags)}. Pass one for each step."
            )
        for column, spans in enumerate((wanted & found, wanted, found)):
            for span in spans:
                counts[span.type][column] += 1
    return _scores(counts)


@by_rows()
def span_counts(
    true: Ragged,
    predicted: Ragged,
    *,
    tags: Sequence[str],
    strict: bool = False,
    scheme: str | None = None,
) -> Array:
    """Counts spans on the device. ``SpanScores.from_counts`` turns any sum of these into scores.

    An id out of range is an error, or under ``jit`` gives NaN.

    Args:
        true: Tags' ids ``[rows, time]``.
        predicted: The predicted ids, with the same lengths in any layout.
        tags: The tags' names by id, in any scheme that ``find_spans`` reads. They are static.
        strict: As in ``span_f1``.
        scheme: As in ``span_f1``.

    Returns:
        float32 ``[num_segments, types, 3]``: the numbers of correct, true and predicted spans of
        each type, with the types in sorted order.

    Examples:
        >>> true, predicted = sk.pack([[1, 2, 1]]), sk.pack([[1, 2, 0]])
        >>> sk.span_counts(true, predicted, tags=["O", "B-PER", "I-PER"]).tolist()
        [[[1.0, 2.0, 1.0]]]
    """
    known = tuple(parsed(tags))
    for name, x in (("true", true), ("predicted", predicted)):
        require_ids(name, x, len(known), f"There are {len(known)} tags.")
        checks.shape(f"{name}.values", x.values, x.segment_ids.shape, "[rows, time]")
    predicted = laid_out_like("predicted", predicted, "true", true)
    counts = _counts(true, predicted.values, known, strict_scheme(known, strict, scheme))
    return mark_broken(counts, true, predicted)


@functools.partial(compiling.jit, static_argnames=("tags", "scheme"))
def _counts(true: Ragged, predicted: Array, tags: tuple[Tag, ...], scheme: str | None) -> Array:
    types = _types(tags)
    of_type = np.array([[tag != OUTSIDE and tag.type == t for t in types] for tag in tags], bool)
    pairs = list(itertools.product((*tags, OUTSIDE), repeat=2))
    joins, opens, closes, blocked = np.array(
        [(a.joins(b), b.opens(a, scheme), a.closes(b, scheme), b.letter == "B") for a, b in pairs]
    ).T
    blocked &= ~opens  # A B that is out of place, to which nothing is joined.
    within = true.mask & ~layout.starts(true.segment_ids)
    slots = lax.broadcasted_iota(jnp.int32, within.shape, 1)

    def ends(values: Array) -> tuple[Array, Array, Array]:
        """At each span's last step: its type, one-hot, and its first slot."""
        ids, bad = as_index(values, len(tags))
        before = jnp.where(within, jnp.roll(ids, 1, axis=1), len(tags)) * (len(tags) + 1) + ids
        after = ids * (len(tags) + 1) + jnp.roll(jnp.where(within, ids, len(tags)), -1, axis=1)
        continues = take(joins, before) & ~jnp.roll(take(blocked, before), 1, axis=1)
        first = lax.cummax(jnp.where(continues, 0, slots), axis=1)
        whole = jnp.take_along_axis(take(opens, before), first, axis=1) & take(closes, after)
        return (
            take(of_type, ids) & (whole & ~jnp.roll(continues, -1, axis=1))[..., None],
            first,
            bad,
        )

    wanted, start, bad = ends(true.values)
    found, other_start, other_bad = ends(predicted)
    right = wanted & found & (start == other_start)[..., None]
    counts = jnp.stack([right, wanted, found], axis=-1).astype(jnp.float32)
    return pool(true.with_values(mark_invalid(bad | other_bad, counts)), "sum")


def _types(tags: Iterable[Tag]) -> list[str]:
    return sorted({tag.type for tag in tags if tag != OUTSIDE})


def _scores(counts: dict[str, np.ndarray]) -> SpanScores:
    def scored(row: np.ndarray, by_type: dict[str, SpanScores]) -> SpanScores:
        right, true, found = row.tolist()
        f1 = 2 * right / max(true + found, 1)
        return SpanScores(right / max(found, 1), right / max(true, 1), f1, int(true), by_type)

    by_type = {name: scored(counts[name], {}) for name in sorted(counts) if counts[name].any()}
    return scored(sum(counts.values(), np.zeros(3)), by_type)
