"""Reads a tagger's train, dev and test sentences, and converts their tags for training."""

from collections.abc import Callable
from pathlib import Path

from seqkit.recipes.errors import InputError
from seqkit.recipes.reading.tagged import Sentence
from seqkit.recipes.tagging import schemes

Splits = dict[str, list[Sentence]]


def read_splits(
    files: dict[str, Path],
    read: Callable[[Path], list[Sentence]],
    scheme: str | None,
    limit: int,
    strict: bool = False,
) -> tuple[Splits, str]:
    """Returns the splits and the scheme. Training sentences over ``limit`` words are split."""
    if not files.keys() >= {"train", "test"}:
        raise InputError("tag needs --train and --test. Pass CoNLL-U or a column file as each.")
    found = {name: read(path) for name, path in files.items()}
    scheme = scheme or schemes.find_scheme(found["train"])
    if strict and scheme in (schemes.PLAIN, schemes.BARE):
        raise InputError("--strict is for tags such as B-PER, and these are not. Leave it out.")
    if scheme == schemes.BARE:
        for split in found.values():
            split[:] = [s._replace(tags=schemes.with_letters(s.tags)) for s in split]
    elif scheme != schemes.PLAIN:
        for name, path in files.items():
            schemes.check(found[name], scheme, path, strict)
    if "dev" not in found:
        if len(train := found["train"]) < 2:
            remedy = "Put a blank line after each sentence, or pass --dev."
            raise InputError(f"has too few sentences to hold any out. {remedy}", files["train"])
        found |= {"train": [s for i, s in enumerate(train) if i % 10 != 1], "dev": train[1::10]}
    found["train"] = [
        Sentence(words[t : t + limit], tags[t : t + limit], lines[t : t + limit])
        for words, tags, lines in found["train"]
        for t in range(0, len(words), limit)
    ]
    learned = scheme if scheme == schemes.PLAIN else schemes.LEARNED
    strictly = dict.fromkeys(("dev", "test"), scheme) if strict else {}
    return {
        name: [
            s._replace(tags=schemes.converted(s.tags, learned, strictly.get(name)))
            for s in found[name]
        ]
        for name in ("train", "dev", "test")
    }, scheme
