"""Connectionist temporal classification (Graves et al., 2006), in log space."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from seqkit._base import checks, compiling
from seqkit._base.arrays import (
    as_index,
    flatten_slots,
    is_concrete,
    poison,
    select,
    take,
    varying_as,
    widen,
)
from seqkit.ops.filtering import filter
from seqkit.ops.lookup import require_ids
from seqkit.ops.pooling import pool
from seqkit.ops.stepwise import shift
from seqkit.ragged import (
    Ragged,
    layout,
    poison_broken,
    poison_slots,
    require_ragged,
    require_same_ids,
)
from seqkit.ragged.sharding import by_rows

_Triple = tuple[Array, Array, Array]
_NEVER = -1e30
"""The log of zero. Unlike ``-inf``, it has finite differences."""


@by_rows()
def ctc_loss(logits: Ragged, labels: Ragged, *, blank: int = 0) -> Array:
    """The negative log-probability of each sequence's labels, over all their alignments.

    Where there is none, since the labels and the blanks between repeats need more steps than there
    are, the loss is ``inf`` and its gradient zero. A label that is the blank or out of range is an
    error, or under ``jit`` gives NaN. The work is the width of ``logits`` times the slots of
    ``labels``, so pack both tightly.

    Args:
        logits: ``[rows, time, classes]``. They need not be normalised.
        labels: Integers with the same ids, and lengths and a layout of their own.
        blank: The class that stands for no label. A negative one counts from the last.

    Returns:
        ``[num_segments]``, in float32 or wider.

    Examples:
        >>> logits, labels = sk.pack([np.zeros((2, 2))] * 2), sk.pack([[1], [1, 1]])
        >>> jnp.exp(-sk.ctc_loss(logits, labels)).round(2).tolist()
        [0.75, 0.0]
    """
    require_same_ids("logits", logits, "labels", labels)
    classes, blank = _classes_and_blank(logits, blank)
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
    return poison_broken(_loss(logits, labels, blank), logits, labels)


@by_rows()
def ctc_decode(logits: Ragged, *, blank: int = 0) -> Ragged:
    """The likeliest class at each step, with repeats merged and then blanks removed.

    The result is int32, in the shape of ``logits``. A step that holds NaN gives a value that no
    table holds. Arguments are as in ``ctc_loss``.

    Examples:
        >>> logits = sk.pack([np.eye(3)[[1, 1, 0, 1, 2]]])
        >>> sk.unpack(sk.ctc_decode(logits))[0].tolist()
        [1, 1, 2]
    """
    require_ragged("logits", logits)
    return poison_broken(_decode(logits, _classes_and_blank(logits, blank)[1]), logits)


def _classes_and_blank(logits: Ragged, blank: int) -> tuple[int, int]:
    values = checks.array("logits.values", logits.values)
    checks.floats("logits.values", values)
    if values.ndim != 3:
        raise ValueError(f"logits.values has shape {values.shape}. Pass [rows, time, classes].")
    classes = values.shape[2]
    if not -classes <= checks.integer("blank", blank, minimum=None) < classes:
        raise ValueError(f"blank is {blank}, but there are {classes} classes. Pass one of them.")
    return classes, blank % classes


@functools.partial(compiling.jit, static_argnames="blank")
def _decode(logits: Ragged, blank: int) -> Ragged:
    lost = jnp.isnan(logits.values).any(axis=-1)
    best = poison_slots(logits.with_values(logits.values.argmax(axis=-1).astype(jnp.int32)), lost)
    return filter(best, (best.values != blank) & (best.values != shift(best, fill=blank).values))


@functools.partial(compiling.jit, static_argnames="blank")
def _loss(logits: Ragged, labels: Ragged, blank: int) -> Array:
    """The recursion runs over the slots of ``labels`` at once, each at its own sequence's step."""
    (_, time, classes), segments = logits.values.shape, logits.num_segments
    log_probs = jnp.maximum(jax.nn.log_softmax(select(logits.mask, widen(logits.values))), _NEVER)
    wanted, bad = as_index(labels.values.ravel(), classes)
    ids, opens = (
        labels.segment_ids.ravel(),
        layout.starts(labels.segment_ids).ravel() | ~labels.mask.ravel(),
    )
    repeats = wanted == jnp.roll(wanted, -1)  # The next label can then be reached only by a gap.

    first = layout.bounds(logits.segment_ids, segments)[0]
    lengths = layout.lengths(logits.segment_ids, segments)
    steps = jnp.arange(time, dtype=jnp.int32)[:, None]
    slots = jnp.where(steps < lengths[None], first[None] + steps, -1)
    blanks = take(log_probs[..., blank].ravel(), slots, distinct=True)
    # Each label reads one stretch of its class's scores, which may run on into other sequences.
    by_class = jnp.pad(flatten_slots(log_probs).T, ((0, 0), (0, time)))
    own_first, own_lengths = take((first, lengths), ids)
    own = jax.vmap(lambda *start: lax.dynamic_slice(by_class, start, (1, time))[0])(
        wanted, own_first
    )

    def step(scores: _Triple, now: _Triple) -> tuple[_Triple, None]:
        """The paths that are still before the first label, at each label, and in the gap after."""
        (before, at, after), (t, label, gap) = scores, now
        running = t < own_lengths
        gap, either = take(gap, ids), _log_add(at, after)
        arriving = jnp.roll(jnp.where(repeats, after, either), 1)
        new = (
            _log_add(at, jnp.where(opens, before, arriving)) + select(running, label),
            either + gap,
        )
        return (before + gap, *select(running, new, (at, after))), None

    zero = varying_as(jnp.zeros(ids.shape, log_probs.dtype), (logits, labels))
    inputs = steps[:, 0], own.T, blanks
    (_, at, after), _ = lax.scan(step, (zero, zero + _NEVER, zero + _NEVER), inputs)

    last = layout.bounds(labels.segment_ids, segments)[1]
    total = jnp.where(last < 0, blanks.sum(axis=0), take(_log_add(at, after), last))
    faulty = pool(labels.with_values((bad | (wanted == blank)).reshape(labels.mask.shape)), "max")
    return poison(faulty, jnp.where(total < _NEVER / 2, jnp.inf, -total))


@jax.custom_jvp
def _log_add(a: Array, b: Array) -> Array:
    """``jnp.logaddexp`` for finite numbers, with one factor to keep for the backward pass."""
    return jnp.maximum(a, b) + jnp.log(1 + jnp.exp(jnp.where(a > b, b - a, a - b)))


@_log_add.defjvp
def _log_add_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    a, b = primals
    smaller = jnp.exp(jnp.where(a > b, b - a, a - b))
    share = jnp.where(a > b, 1, smaller) / (1 + smaller)
    return _log_add(*primals), tangents[1] + share * (tangents[0] - tangents[1])
