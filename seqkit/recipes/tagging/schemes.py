"""Detects, checks and converts the schemes in which tags mark spans."""

from collections.abc import Iterator
from pathlib import Path

import seqkit as sk
from seqkit.recipes.errors import InputError, counted, quoted, warn
from seqkit.recipes.reading.tagged import Sentence

PLAIN, BARE = "none", "io"
"""The schemes for tags that mark no spans, and for span types with no prefix such as ``B-``."""
SCHEMES = ("iob1", "iob2", "bioes", "bilou", PLAIN, "bmes", BARE)
LEARNED = "bioes"
"""The scheme that the model is trained on, whichever one the files use."""


def find_scheme(sentences: list[Sentence]) -> str:
    """Detects the scheme. If 90% of tags look like span tags, ``check`` refuses the others."""
    tags = [tag for sentence in sentences for tag in sentence.tags]
    marks = {tag for tag in set(tags) if _is_span_tag(tag)}
    typed = any("-" in tag for tag in marks)
    if not ((typed and sum(t in marks for t in tags) >= 0.9 * len(tags)) or {*tags} == {*"BIO"}):
        return PLAIN
    letters = {tag[0] for tag in marks}
    if sum(tag[0] == "M" for tag in tags) > sum(tag[0] == "I" for tag in tags):
        return "bmes"
    if letters & {*"ESLU"}:
        return "bioes" if letters & {*"ES"} else "bilou"
    whole = (s.tags for s in sentences if marks.issuperset(s.tags))
    firsts = [tags[span.start][0] for tags in whole for span in sk.find_spans(tags)]
    return "iob1" if firsts.count("I") > firsts.count("B") else "iob2"


def check(sentences: list[Sentence], scheme: str, path: Path, strict: bool = False) -> None:
    """Refuses a tag that is not a span tag, and warns of one that is invalid in its position."""
    invalid = {
        tag
        for tag in {t for s in sentences for t in s.tags}
        if not _is_span_tag(tag, scheme if strict else None)
    }
    for tag, line in (pair for s in sentences for pair in zip(s.tags, s.lines, strict=True)):
        if tag in invalid:
            of_scheme = f" of {scheme.upper()}" * strict
            remedy = "Write O or one such as B-PER, or pass --scheme none."
            raise InputError(f"{quoted(tag)} is not a span tag{of_scheme}. {remedy}", path, line)
    if misplaced := list(_out_of_place(sentences, scheme)):
        line, tag, meant = misplaced[0]
        problem = (
            f"{quoted(tag)} is not valid here in {scheme.upper()}, and is read as {quoted(meant)}"
        )
        problem += ", though --strict scores no such span" * strict
        warn(f"{problem}. ({counted(len(misplaced), 'such tag')})", path, line)


def with_letters(tags: list[str]) -> list[str]:
    """Converts tags with no prefix to IOB1."""
    return [tag if tag == "O" else f"I-{tag}" for tag in tags]


def converted(tags: list[str], scheme: str, strictly: str | None = None) -> list[str]:
    """Converts tags to ``scheme``.

    If ``strictly`` names the tags' current scheme, spans that violate it are dropped.
    """
    if scheme == PLAIN:
        return tags
    if scheme == BARE:
        return [tag.partition("-")[2] or tag for tag in tags]
    spans = sk.find_spans(tags, strict=strictly is not None, scheme=strictly)
    return sk.span_tags(spans, len(tags), scheme=scheme)


def _out_of_place(sentences: list[Sentence], scheme: str) -> Iterator[tuple[int, str, str]]:
    for _, tags, lines in sentences:
        places = zip(lines, tags, converted(tags, scheme), strict=True)
        yield from ((line, tag, meant) for line, tag, meant in places if tag != meant)


def _is_span_tag(tag: str, strictly: str | None = None) -> bool:
    try:
        converted([tag], LEARNED, strictly)
    except ValueError:
        return False
    return True
