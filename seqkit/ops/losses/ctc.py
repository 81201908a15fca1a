"""Connectionist temporal classification (Graves et al., 2006), in log space."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks, compiling, hardware
from seqkit._base.arrays import (
    as_index,
    is_concrete,
    is_symbolic,
    take,
)
from seqkit.ops.filtering import filter
from seqkit.ops.lookup import require_ids
from seqkit.ops.losses import ctc_accelerator
from seqkit.ops.losses.lattice import Lattice, log_add
from seqkit.ragged import (
    Ragged,
    layout,
    mark_broken,
    mark_invalid_slots,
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

    A sequence has no alignment if its labels, with a blank between each repeated pair, need more
    frames than it has. Its loss is then ``inf``, with a gradient of zero. A label that is the blank
    or out of range raises an error, or under ``jit`` gives NaN. The work is proportional to
    ``rows * time * max_labels``.

    Args:
        logits: ``[rows, time, classes]``. Log-softmax is applied to them.
        labels: The transcripts: integers with the same segment ids, in any layout.
        blank: The class that stands for no label. A negative one counts from the last.
        max_labels: The length of the longest transcript. A longer one raises an error, or under
            ``jit`` gives NaN. By default it is read from the labels if they are concrete, and is
            the width of their rows if they are traced.

    Returns:
        ``[num_segments]``, in float32 or wider.

    Examples:
        >>> logits, labels = sk.pack([np.zeros((2, 2))] * 2), sk.pack([[1], [1, 1]])
        >>> jnp.exp(-sk.ctc_loss(logits, labels)).round(2).tolist()
        [0.75, 0.0]
    """
    blank, bound = _checked(logits, labels, blank, max_labels)
    return mark_broken(_loss(logits, labels, blank, bound), logits, labels)


@by_rows()
def ctc_align(
    logits: Ragged, labels: Ragged, *, blank: int = 0, max_labels: int | None = None
) -> tuple[Array, Ragged]:
    """Forced alignment: the Viterbi path that spells each sequence's labels.

    The arguments are as in ``ctc_loss``.

    Returns:
        Each path's log-probability ``[num_segments]``, and for each frame the position of its label
        in the transcript, or -1 for a blank. A sequence with no alignment gets a log-probability of
        ``-inf``, and -1 at every frame.

    Examples:
        >>> logits = sk.pack([np.eye(3)[[2, 2, 0, 1]]])
        >>> sk.ctc_align(logits, sk.pack([[2, 1]]))[1].values.tolist()
        [[0, 0, -1, 1]]
    """
    blank, bound = _checked(logits, labels, blank, max_labels)
    return mark_broken(_align(logits, labels, blank, bound), logits, labels)


@by_rows()
def ctc_decode(logits: Ragged, *, blank: int = 0, previous: ArrayLike | None = None) -> Ragged:
    """Greedy decoding: each frame's likeliest class, with repeats merged and blanks removed.

    The result is int32, with the rows and time of ``logits``. A frame that holds NaN gives the
    invalid label ``-2**31``.

    Args:
        logits: As in ``ctc_loss``.
        blank: As in ``ctc_loss``.
        previous: ``[num_segments]``, the likeliest class of the frame before each sequence, or the
            blank if there is none. With it, decoding an utterance in chunks gives the same text as
            decoding it whole.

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
    return mark_broken(_decode(logits, previous, blank), logits)


def _checked(
    logits: Ragged, labels: Ragged, blank: int, max_labels: int | None
) -> tuple[int, int | None]:
    """Checks the arguments. Returns the blank's class, and a bound on a transcript's length."""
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
    bound = None if max_labels is None else checks.integer("max_labels", max_labels, minimum=0)
    if not is_concrete(labels.segment_ids):
        return blank, bound
    ids = np.asarray(labels.segment_ids)
    longest = int(np.bincount(ids[(ids >= 0) & (ids < labels.num_segments)]).max(initial=0))
    if bound is not None and longest > bound:
        raise ValueError(f"max_labels is {bound}, but a sequence has {longest} labels. Raise it.")
    # The bound is rounded up, so that few different sizes are compiled.
    return blank, -(-longest // _ROUNDING) * _ROUNDING if bound is None else bound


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
    best = mark_invalid_slots(
        logits.with_values(logits.values.argmax(axis=-1).astype(jnp.int32)), lost
    )
    before = jnp.where(
        layout.starts(logits.segment_ids), previous, jnp.roll(best.values, 1, axis=1)
    )
    return filter(best, (best.values != blank) & (best.values != before))


@functools.partial(compiling.jit, static_argnames=("blank", "bound"))
def _loss(logits: Ragged, labels: Ragged, blank: int, bound: int | None) -> Array:
    lattice = Lattice.of(logits, labels, blank, bound)
    sizes = *logits.values.shape, *lattice.transcripts.shape
    if hardware.on_cpu() or is_symbolic(*sizes) or 0 in sizes:
        return -lattice.scores(log_add)
    return -ctc_accelerator.log_likelihoods(lattice)


@functools.partial(compiling.jit, static_argnames=("blank", "bound"))
def _align(logits: Ragged, labels: Ragged, blank: int, bound: int | None) -> tuple[Array, Ragged]:
    scores, path = Lattice.of(logits, labels, blank, bound).best_path()
    lost = take(jnp.isnan(scores), logits.segment_ids)
    return scores, mark_invalid_slots(logits.with_values(path), lost)
