"""Tagging schemes such as IOB2: what each tag means, and which may follow it. Host code only."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from seqkit._base import checks

# The letters for the first step of a span, a middle one, the last, and one that is alone.
SCHEMES = {"iob1": "IIII", "iob2": "BIIB", "bioes": "BIES", "bilou": "BILU", "bmes": "BMES"}
_TAG = re.compile(r"O|([BIMESLU])(?:-(.+))?")


class Span(NamedTuple):
    """A typed stretch of a sequence, whose steps are ``[start:stop]``."""

    type: str
    start: int
    stop: int


class Tag(NamedTuple):
    letter: str
    type: str

    def joins(self, following: "Tag") -> bool:
        """Whether the two, side by side, are in one span."""
        return self.letter in "BIM" and following.letter in "IMEL" and self.type == following.type

    def opens(self, before: "Tag", scheme: str | None) -> bool:
        """Whether a span may begin at this tag. With no ``scheme``, the reading is lenient."""
        if scheme is None or self.letter == "O":
            return self.letter != "O"
        if scheme == "iob1":
            return self.letter == "I" or before.joins(self._replace(letter="I"))
        return self.letter in ("B", SCHEMES[scheme][3])

    def closes(self, after: "Tag", scheme: str | None) -> bool:
        """Whether a span may end at this tag.

        As in seqeval, IOB1 drops a lone B that comes before the B of another type.
        """
        if scheme == "iob1":
            return not (self.letter == after.letter == "B" and self.type != after.type)
        return scheme in (None, "iob2") or self.letter in SCHEMES[scheme][2:]


OUTSIDE = Tag("O", "")


def parsed(tags: Iterable[str]) -> list[Tag]:
    if isinstance(tags, str):
        raise TypeError(f"The tags are one string, {tags!r:.40}. Pass a list of them.")
    found = []
    for tag in tags:
        if not isinstance(tag, str):
            raise TypeError(f"A tag is {tag!r:.40}. Pass the tags' names, such as 'B-PER'.")
        if not (match := _TAG.fullmatch(tag)):
            raise ValueError(f"{tag!r:.40} is no span tag. Write O, or one such as B-PER or I-PER.")
        found.append(Tag(match[1] or "O", match[2] or ""))
    return found


def scheme_of(tags: Iterable[Tag], scheme: str | None) -> str:
    """The scheme that was named, or else the one that the letters suggest."""
    letters = {tag.letter for tag in tags}
    if scheme is None:
        hints = {"bmes": "M", "bioes": "ES", "bilou": "LU"}
        scheme = next((name for name, hint in hints.items() if letters & {*hint}), "iob2")
    checks.choice("scheme", scheme, SCHEMES)
    if foreign := letters - {*"BO", *SCHEMES[scheme]}:
        raise ValueError(
            f"tags has the letter {min(foreign)}, which {scheme} lacks. Pass the right scheme, "
            "or convert the tags with sk.find_spans and sk.span_tags."
        )
    return scheme


def strict_scheme(tags: Iterable[Tag], strict: bool, scheme: str | None) -> str | None:
    """The scheme to read the tags strictly in, or None to read them leniently."""
    if scheme is not None and not strict:
        raise ValueError("scheme is for strict reading. Pass strict=True, or leave it out.")
    return scheme_of(tags, scheme) if strict else None


def find_spans(
    tags: Sequence[str], *, strict: bool = False, scheme: str | None = None
) -> list[Span]:
    """The spans that one sequence's tags mark, in IOB1, IOB2, BIOES, BILOU or BMES.

    As in CoNLL's scorer, a tag that cannot continue a span begins one, such as ``I-`` after ``O``.

    Args:
        tags: The tags' names, one for each step.
        strict: Keeps only the spans that are written as the scheme demands, as in seqeval.
        scheme: The scheme for strict reading, as in ``allowed_transitions``.

    Examples:
        >>> sk.find_spans(["B-PER", "I-PER", "O", "I-LOC"])
        [Span(type='PER', start=0, stop=2), Span(type='LOC', start=3, stop=4)]
    """
    known, spans = [*parsed(tags), OUTSIDE], list[Span]()
    scheme = strict_scheme(known, strict, scheme)
    for t, tag in enumerate(known):
        if spans and spans[-1].stop == t and known[t - 1].joins(tag):
            spans[-1] = spans[-1]._replace(stop=t + 1)
        elif tag.opens(known[t - 1], scheme):
            spans.append(Span(tag.type, t, t + 1))
    return [span for span in spans if known[span.stop - 1].closes(known[span.stop], scheme)]


def span_tags(
    spans: Iterable[tuple[str, int, int]], length: int, *, scheme: str = "iob2"
) -> list[str]:
    """The tags that mark these spans. After ``find_spans``, it turns one scheme into another.

    Args:
        spans: Each a type, a start and a stop. They must not overlap.
        length: The length of the sequence.
        scheme: "iob1", "iob2", "bioes", "bilou" or "bmes".

    Examples:
        >>> sk.span_tags([("PER", 0, 2), ("LOC", 3, 4)], 4, scheme="bioes")
        ['B-PER', 'E-PER', 'O', 'S-LOC']
    """
    checks.choice("scheme", scheme, SCHEMES)
    tags = ["O"] * checks.integer("length", length, minimum=0)
    first, middle, last, alone = list(SCHEMES[scheme])
    before = Span("", -1, -1)
    for span in sorted((Span(*span) for span in spans), key=lambda span: span.start):
        if not max(before.stop, 0) <= span.start < span.stop <= length:
            raise ValueError(
                f"{span} is empty, overlaps another or lies outside the {length} steps. "
                "Give each span steps of its own."
            )
        size = span.stop - span.start
        letters = alone if size == 1 else first + middle * (size - 2) + last
        if scheme == "iob1" and (before.type, before.stop) == (span.type, span.start):
            letters = "B" + letters[1:]
        tags[span.start : span.stop] = (f"{c}-{span.type}" if span.type else c for c in letters)
        before = span
    return tags


def allowed_transitions(tags: Sequence[str], *, scheme: str | None = None) -> dict[str, np.ndarray]:
    """CRF scores that forbid every path which the scheme cannot write. Add them to learned ones.

    Args:
        tags: The tags' names, by id.
        scheme: "iob1", "iob2", "bioes", "bilou" or "bmes". By default the letters decide, and
            tags with only ``B`` and ``I`` are IOB2.

    Returns:
        ``transitions``, ``start`` and ``end`` as ``crf_loss`` takes them, in float32: zero where
        it is allowed, and ``-inf`` where not.

    Examples:
        >>> sk.allowed_transitions(["O", "B-PER", "I-PER"])["transitions"].tolist()
        [[0.0, 0.0, -inf], [0.0, 0.0, 0.0], [0.0, 0.0, 0.0]]
    """
    known = parsed(tags)
    scheme = scheme_of(known, scheme)

    def allows(before: Tag, after: Tag) -> bool:
        if scheme == "iob1":
            return after.letter != "B" or before.joins(after._replace(letter="I"))
        unfinished = scheme != "iob2" and before.letter in "BIM"
        return before.joins(after) or not (unfinished or after.letter in "IMEL")

    # A sequence starts and ends as if it stood between two steps that are outside.
    padded = [*known, OUTSIDE]
    scores = np.array([[0 if allows(a, b) else -np.inf for b in padded] for a in padded], "float32")
    return {"transitions": scores[:-1, :-1], "start": scores[-1, :-1], "end": scores[:-1, -1]}
