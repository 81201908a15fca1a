"""Whether a file's tags mark spans, and in which scheme."""

from collections.abc import Iterator
from pathlib import Path

import seqkit as sk
from seqkit.recipes.errors import InputError, counted, quoted, warn
from seqkit.recipes.reading.tagged import Sentence

PLAIN, BARE = "none", "io"
"""Tags that mark no spans, and those that are a span's type with no letter before it."""
SCHEMES = ("iob1", "iob2", "bioes", "bilou", PLAIN, "bmes", BARE)
LEARNED = "bioes"
"""What the model itself uses, whatever the files do."""


def find_scheme(sentences: list[Sentence]) -> str:
    """Tags mark spans if nearly all look so. The others are then slips, and are refused later."""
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
    """Refuses a tag that marks no span, and warns of one that the scheme would not write there."""
    strange = {
        tag
        for tag in {t for s in sentences for t in s.tags}
        if not _is_span_tag(tag, scheme if strict else None)
    }
    for tag, line in (pair for s in sentences for pair in zip(s.tags, s.lines, strict=True)):
        if tag in strange:
            own = f" of {scheme.upper()}" * strict
            remedy = "Write O or one such as B-PER, or pass --scheme none."
            raise InputError(f"{quoted(tag)} is no span tag{own}. {remedy}", path, line)
    if odd := list(_out_of_place(sentences, scheme)):
        line, tag, meant = odd[0]
        doubt = (
            f"{quoted(tag)} cannot stand here in {scheme.upper()}, and is read as {quoted(meant)}"
        )
        doubt += ", though --strict scores no such span" * strict
        warn(f"{doubt}. ({counted(len(odd), 'such tag')})", path, line)


def with_letters(tags: list[str]) -> list[str]:
    """Bare tags as IOB1."""
    return [tag if tag == "O" else f"I-{tag}" for tag in tags]


def converted(tags: list[str], scheme: str, strictly: str | None = None) -> list[str]:
    """``strictly`` names the tags' own scheme, if spans that break it are to be dropped."""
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
