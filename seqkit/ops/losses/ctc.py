"""Connectionist temporal classification (Graves et al., 2006), in log space."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import (
    as_index,
    is_concrete,
    take,
)
from seqkit.ops.filtering import filter
from seqkit.ops.lookup import require_ids
from seqkit.ops.losses.lattice import Lattice, log_add
from seqkit.ragged import (
    Ragged,
    layout,
    poison_broken,
    poison_slots,
    require_ragged,
    require_same_ids,
)
from seqkit.ragged.sharding import by_rows

_ROUNDING = 32


@by_rows()
def ctc_loss(
    logits: Ragged, labels: Ragged, *, blank: int = 0, max_labels: int | None = None
) -> Array:
    """The negative log-probability of each sequence's labels, over all their alignments.

    Where there is none, since the labels and the blanks between repeats need more steps than there
    are, the loss is ``inf`` and its gradient zero. A label that is the blank or out of range is an
    error, or under ``jit`` gives NaN. The work is the slots of ``logits`` times ``max_labels``.

    Args:
        logits: ``[rows, time, classes]``. They need not be normalised.
        labels: Integers with the same ids, and lengths and a layout of their own.
        blank: The class that stands for no label. A negative one counts from the last.
        max_labels: The most labels that one sequence may have. More are an error, or under ``jit``
            give NaN. Concrete labels need none. For traced ones it is by default a row's width.

    Returns:
        ``[num_segments]``, in float32 or wider.

    Examples:
        >>> logits, labels = sk.pack([np.zeros((2, 2))] * 2), sk.pack([[1], [1, 1]])
        >>> jnp.exp(-sk.ctc_loss(logits, labels)).round(2).tolist()
        [0.75, 0.0]
    """
    blank, most = _checked(logits, labels, blank, max_labels)
    return poison_broken(_loss(logits, labels, blank, most), logits, labels)


@by_rows()
def ctc_align(
    logits: Ragged, labels: Ragged, *, blank: int = 0, max_labels: int | None = None
) -> tuple[Array, Ragged]:
    """The likeliest path that spells each sequence's labels. Arguments are as in ``ctc_loss``.

    Returns:
        Each path's log-probability ``[num_segments]``, and for each frame the position of its label
        in the transcript, or -1 for a blank. Where there is no path, that is ``-inf`` and all -1.

    Examples:
        >>> logits = sk.pack([np.eye(3)[[2, 2, 0, 1]]])
        >>> sk.ctc_align(logits, sk.pack([[2, 1]]))[1].values.tolist()
        [[0, 0, -1, 1]]
    """
    blank, most = _checked(logits, labels, blank, max_labels)
    return poison_broken(_align(logits, labels, blank, most), logits, labels)


@by_rows()
def ctc_decode(logits: Ragged, *, blank: int = 0, previous: ArrayLike | None = None) -> Ragged:
    """The likeliest class at each step, with repeats merged and then blanks removed.

    The result is int32, in the shape of ``logits``. A step that holds NaN gives a value that no
    table holds.

    Args:
        logits: As in ``ctc_loss``.
        blank: Likewise.
        previous: ``[num_segments]``, the likeliest class of the frame before each sequence, or the
            blank if there is none. With it, pieces give the text of the whole.

    Examples:
        >>> logits = sk.pack([np.eye(3)[[1, 1, 0, 1, 2]]])
        >>> sk.unpack(sk.ctc_decode(logits))[0].tolist()
        [1, 1, 2]
    """
    require_ragged("logits", logits)
    classes, blank = classes_and_blank(logits, blank)
    previous = checks.integers("previous", blank if previous is None else previous)
    previous = checks.one_or_each("previous", previous, logits.num_segments, "num_segments")
    checks.in_range("previous", previous, classes, f"There are {classes} classes.")
    return poison_broken(_decode(logits, previous, blank), logits)


def _checked(
    logits: Ragged, labels: Ragged, blank: int, max_labels: int | None
) -> tuple[int, int | None]:
    """The blank, and a bound on the labels."""
    require_same_ids("logits", logits, "labels", labels)
    classes, blank = classes_and_blank(logits, blank)
    require_ids("labels", labels, classes, f"There are {classes} classes.")
    checks.shape("labels.values", labels.values, labels.segment_ids.shape, "[rows, time]")
    if is_concrete(labels):
        values, remedy = np.asarray(labels.values), "That is the blank. Give it a class of its own."
        checks.refuse(
            "labels.values",
            values,
            (values == blank) & (np.asarray(labels.segment_ids) >= 0),
            remedy,
        )
    most = None if max_labels is None else checks.integer("max_labels", max_labels, minimum=0)
    if not is_concrete(labels.segment_ids):
        return blank, most
    ids = np.asarray(labels.segment_ids)
    longest = int(np.bincount(ids[(ids >= 0) & (ids < labels.num_segments)]).max(initial=0))
    if most is not None and longest > most:
        raise ValueError(f"max_labels is {most}, but a sequence has {longest} labels. Raise it.")
    # It is rounded up, so that few sizes are compiled.
    return blank, -(-longest // _ROUNDING) * _ROUNDING if most is None else most


def classes_and_blank(logits: Ragged, blank: int) -> tuple[int, int]:
    values = checks.array("logits.values", logits.values)
    checks.floats("logits.values", values)
    if values.ndim != 3:
        raise ValueError(f"logits.values has shape {values.shape}. Pass [rows, time, classes].")
    classes = values.shape[2]
    if not -classes <= checks.integer("blank", blank, minimum=None) < classes:
        raise ValueError(f"blank is {blank}, but there are {classes} classes. Pass one of them.")
    return classes, blank % classes


@functools.partial(compiling.jit, static_argnames="blank")
def _decode(logits: Ragged, previous: Array, blank: int) -> Ragged:
    previous, bad = take(as_index(previous, logits.values.shape[2]), logits.segment_ids)
    lost = jnp.isnan(logits.values).any(axis=-1) | bad
    best = poison_slots(logits.with_values(logits.values.argmax(axis=-1).astype(jnp.int32)), lost)
    before = jnp.where(
        layout.starts(logits.segment_ids), previous, jnp.roll(best.values, 1, axis=1)
    )
    return filter(best, (best.values != blank) & (best.values != before))


@functools.partial(compiling.jit, static_argnames=("blank", "most"))
def _loss(logits: Ragged, labels: Ragged, blank: int, most: int | None) -> Array:
    return -Lattice.of(logits, labels, blank, most).scores(log_add)


@functools.partial(compiling.jit, static_argnames=("blank", "most"))
def _align(logits: Ragged, labels: Ragged, blank: int, most: int | None) -> tuple[Array, Ragged]:
    scores, path = Lattice.of(logits, labels, blank, most).best_path()
    lost = take(jnp.isnan(scores), logits.segment_ids)
    return scores, poison_slots(logits.with_values(path), lost)
