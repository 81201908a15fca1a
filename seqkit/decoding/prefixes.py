"""CTC prefix beam search (Hannun et al., 2014), along the rows of a batch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import PyTree, flatten_slots, grid, select, take, varying_as
from seqkit.decoding.beams import checked_sizes, picked, top_indices
from seqkit.decoding.decoders import Decoded
from seqkit.decoding.problem import Fixed, Problem, TokenStep, checked, solved
from seqkit.ops.filtering import filter
from seqkit.ops.losses.ctc import classes_and_blank
from seqkit.ops.losses.lattice import NEVER, log_add, log_probs_of
from seqkit.ragged import Ragged, assemble, layout, mark_broken, mark_invalid_slots, require_ragged
from seqkit.ragged.sharding import on_every_device


@on_every_device
def ctc_beam_search(
    logits: Ragged,
    *,
    beam_size: int,
    blank: int = 0,
    step: TokenStep | None = None,
    state: PyTree = None,
    start: ArrayLike = 0,
    weight: ArrayLike = 1.0,
    bonus: ArrayLike = 0.0,
    end: int | None = None,
    context: PyTree = None,
    num_best: int | None = None,
) -> Decoded:
    """CTC prefix beam search: the likeliest text of each sequence, summed over its alignments.

    A text's score is ``log p(text | frames) + weight * log p(text) + bonus * len(text)``, in which
    the first term counts only the alignments that stayed in the beam.

    Args:
        logits: ``[rows, time, classes]``, as in ``ctc_loss``.
        beam_size: How many prefixes to keep.
        blank: As in ``ctc_loss``.
        step: A language model for shallow fusion, ``(state, token) -> (state, logits)`` for one
            example. Its vocabulary begins with the classes, and may be larger. It runs for each
            prefix at each frame.
        state: ``[num_segments, ...]``, the language model's state before ``start``.
        start: The language model's first token: one for all, or ``[num_segments]``.
        weight: Multiplies the language model's log-probabilities.
        bonus: The insertion bonus for each label. It offsets a language model's bias towards short
            texts.
        end: The language model's end-of-text token, whose probability is then part of the score.
        context: A pytree ``[num_segments, ...]`` that ``step`` gets as its third argument.
        num_best: How many texts to return, up to ``beam_size``. Sequence ``i``'s ``k``-th best has
            the id ``i * num_best + k``, which is unused if fewer texts are possible. Each row of
            ``logits`` becomes ``num_best`` rows. By default, only the best.

    Returns:
        The texts, laid out as by ``ctc_decode``, and their scores. All are ``finished``.

    Examples:
        >>> logits = sk.pack([np.log([[0.6, 0.4]] * 2)])  # The likeliest path is all blanks.
        >>> found = sk.ctc_beam_search(logits, beam_size=4)
        >>> sk.unpack(found.tokens)[0].tolist(), round(float(jnp.exp(found.scores[0])), 2)
        ([1], 0.64)
    """
    require_ragged("logits", logits)
    (classes, blank), count = classes_and_blank(logits, blank), logits.num_segments
    size, wanted = checked_sizes(beam_size, num_best)
    sizes = {"size": size, "wanted": wanted, "blank": blank}
    for name, number in (("weight", weight), ("bonus", bonus)):
        checks.shape(name, checks.array(name, number), (), "one number")
    if step is None:
        if state is not None or end is not None or context is not None:
            raise ValueError("state, end and context are for a language model. Pass its step too.")
        tokens, scores = _without_model(None, logits, weight, bonus, **sizes)
    else:
        start = checks.one_or_each("start", checks.integers("start", start), count, "num_segments")
        end = None if end is None else checks.integer("end", end, minimum=0)
        model = checked(step, state, start, 1, end, None, False, context)
        if model.vocabulary < classes - (blank == classes - 1):
            raise ValueError(
                f"step scores {model.vocabulary} tokens, but there are {classes} classes. "
                "Give it a token for each, under the same number."
            )
        tokens, scores = solved(_search, model, logits, weight, bonus, **sizes)
    scores = mark_broken(scores, logits).ravel()
    in_use = tokens.segment_mask & (num_best is None or scores != -jnp.inf)
    return Decoded(assemble(tokens.values, tokens.segment_ids, in_use), scores, in_use)


class _Beam(NamedTuple):
    """One row's prefixes.

    Attributes:
        blank_end: The log-probability of each prefix's alignments that end in a blank.
        label_end: The log-probability of its alignments that end in a label.
        added: The rest of its score: the language model's part, and the insertion bonus.
        last: Its last label, or the blank if it has none.
        hash: A hash of the prefix, as two 32-bit words.
        parent: The hash of the prefix without its last label.
        model: The language model's state, and its log-probabilities for the next token.
    """

    blank_end: Array
    label_end: Array
    added: Array
    last: Array
    hash: Array
    parent: Array
    model: tuple[PyTree, Array] | None


def _search(
    model: Problem | None,
    logits: Ragged,
    weight: ArrayLike,
    bonus: ArrayLike,
    size: int,
    wanted: int,
    blank: int,
) -> tuple[Ragged, Array]:
    """The best texts, and their scores ``[num_segments, wanted]``."""
    ids, log_probs = logits.segment_ids, log_probs_of(logits)
    classes, dtype = log_probs.shape[2], log_probs.dtype
    weight, bonus = jnp.asarray(weight, dtype), jnp.asarray(bonus, dtype)
    each = jnp.arange(classes, dtype=jnp.int32)[None]

    def lm_step(
        state: PyTree, tokens: Array, fixed: Fixed | None, fixed_axis: int | None = None
    ) -> tuple[PyTree, Array] | None:
        if model is None or fixed is None:
            return None
        state, scores = jax.vmap(model.log_probs, (0, 0, fixed_axis))(state, tokens, fixed)
        scores = weight * jnp.maximum(scores.astype(dtype), NEVER)
        return state, jnp.pad(scores, ((0, 0), (0, max(classes - model.vocabulary, 0))))

    def end_score(lm: tuple[PyTree, Array] | None) -> Array:
        return lm[1][:, model.ends[0]] if lm and model and model.ends else jnp.zeros((), dtype)

    def begin(lm: tuple[PyTree, Array] | None) -> _Beam:
        never, hashes = jnp.full(size, NEVER, dtype), jnp.zeros((size, 2), jnp.uint32)
        lm = jax.tree.map(lambda leaf: lax.broadcast(leaf, (size,)), lm)
        last = jnp.full(size, blank, jnp.int32)
        return _Beam(never.at[0].set(0), never, 0 * never, last, hashes + 1, hashes, lm)

    def advance(beam: _Beam, frame: Array, fixed: Fixed | None) -> tuple[_Beam, Array]:
        """Candidates are ``[prefix, class]``, where the blank leaves the prefix as it is."""
        total, last = log_add(beam.blank_end, beam.label_end), beam.last
        longer = (
            jnp.where(each == last[:, None], beam.blank_end[:, None], total[:, None]) + frame[None]
        )
        # An extension that equals another prefix in the beam is merged into that prefix.
        live = total > NEVER / 2
        joins = (beam.parent[:, None] == beam.hash[None]).all(axis=2) & live[:, None] & live[None]
        twin = jnp.where(joins, jnp.arange(size, dtype=jnp.int32)[None], -1).max(axis=1)
        place = jnp.where(twin < 0, -1, twin * classes + last)
        joined = jnp.where(twin < 0, NEVER, take(longer.ravel(), place))
        longer = longer.ravel().at[place].set(NEVER, mode="drop", wrap_negative_indices=False)
        blank_end, label_end = total + frame[blank], log_add(beam.label_end + frame[last], joined)

        gain = bonus if beam.model is None else bonus + beam.model[1][:, :classes]
        added = beam.added[:, None] + jnp.where(each == blank, 0, gain)
        paths = jnp.where(
            each == blank, log_add(blank_end, label_end)[:, None], longer.reshape(size, -1)
        )
        picks = top_indices(lax.stop_gradient(paths + added).ravel(), size)
        parents, tokens = jnp.divmod(picks, classes)
        same = picked(beam._replace(blank_end=blank_end, label_end=label_end), parents)
        lm = lm_step(same.model and same.model[0], jnp.where(tokens == blank, 0, tokens), fixed)
        scores = jnp.full_like(blank_end, NEVER), longer[picks], added.ravel()[picks]
        new = _Beam(*scores, tokens, _hashed(same.hash, tokens), same.hash, lm)
        return select(tokens == blank, same, new), picks

    def at_frame(beams: _Beam, now: PyTree) -> tuple[_Beam, PyTree]:
        segments, fresh, frames = now
        fixed = take(model and model.fixed, jnp.maximum(segments, 0))
        beams, picks = jax.vmap(advance)(select(fresh, starts(segments), beams), frames, fixed)
        ends = log_add(beams.blank_end, beams.label_end) + beams.added
        ends += jax.vmap(end_score)(beams.model) if model and model.ends else 0
        return beams, (picks, ends)

    def starts(segments: Array) -> _Beam:
        return jax.vmap(begin, axis_size=segments.shape[0])(take(first, jnp.maximum(segments, 0)))

    def backtrack(chosen: Array, now: PyTree) -> tuple[Array, Array]:
        picks, best, ending = now
        return jnp.divmod(jnp.take_along_axis(picks, select(ending, best, chosen), axis=1), classes)

    first = lm_step(model.state, model.start, model.fixed, fixed_axis=0) if model else None
    inputs = ids.T, (layout.starts(ids) | (ids < 0)).T, log_probs.swapaxes(0, 1)
    nowhere = jnp.zeros((ids.shape[0], wanted), jnp.int32)
    beams, nowhere = varying_as((starts(nowhere[:, 0]), nowhere), (inputs, first, weight, bonus))
    _, (picks, scores) = lax.scan(at_frame, beams, inputs)

    # A sequence's beam is ranked at its last frame. With no frame, it holds only the empty text.
    last = layout.bounds(ids, logits.num_segments)[1]
    empty = jnp.full((last.shape[0], size), NEVER, dtype).at[:, 0].set(end_score(first))
    scores = select(last < 0, empty, take(flatten_slots(scores.swapaxes(0, 1)), last))
    best = top_indices(lax.stop_gradient(scores), wanted)
    scores = jnp.take_along_axis(scores, best, axis=1)
    scores = jnp.where(scores < NEVER / 2, -jnp.inf, scores)
    paths = lax.scan(
        backtrack, nowhere, (picks, take(best, ids.T), layout.ends(ids).T), reverse=True
    )
    return _texts(paths[1].transpose(1, 2, 0), mark_broken(scores, logits), logits, blank), scores


_without_model = compiling.jit(_search, static_argnames=("size", "wanted", "blank"))


def _texts(paths: Array, scores: Array, logits: Ragged, blank: int) -> Ragged:
    """The labels in ``paths``, ``[rows, wanted, time]``, as a batch with an id for each score."""
    wanted, ids = paths.shape[1], logits.segment_ids[:, None]
    plain = ids & ~layout.FAULT  # The scores already tell of a fault.
    known = (plain >= 0) & (plain < logits.num_segments)
    ranks = grid(*paths.shape)[1]
    ids = flatten_slots(jnp.where(known, plain * wanted + ranks, jnp.where(ids == -1, ids, -2)))
    x = assemble(flatten_slots(paths), ids, jnp.repeat(logits.segment_mask, wanted))
    lost, possible = take((jnp.isnan(scores).ravel(), scores.ravel() != -jnp.inf), ids)
    return filter(mark_invalid_slots(x, lost), ((x.values != blank) & possible) | lost)


def _hashed(hashes: Array, tokens: Array) -> Array:
    """Two prefixes in a beam have the same hash about once in 2 ** 64 times."""
    high, low = hashes[:, 0], hashes[:, 1] + tokens.astype(jnp.uint32)
    for factor in (0x85EBCA6B, 0xC2B2AE35, 0x9E3779B1):
        mixed = (low ^ (low >> 15)) * jnp.uint32(factor)
        high, low = low, high + (mixed ^ (mixed >> 13))
    return jnp.stack([high, low], axis=1)
