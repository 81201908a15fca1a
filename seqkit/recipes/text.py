"""Tokenisers, and the vocabulary that maps tokens to ids."""

from __future__ import annotations

import collections
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from seqkit.recipes.errors import InputError, quoted

UNKNOWN = "<unk>"

# Chinese and Japanese put no spaces between words, so there each character is a token.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_PUNCTUATION = (
    r"!-/:-@\[-`{-~" "\u00a1\u00ab\u00bb\u00bf\u060c\u061f\u0964\u2010-\u206f\u3000-\u303f"
)
_EMOJI = "\u2600-\u27bf\U0001f000-\U0001faff"
# Unlike \w, this keeps the combining marks of scripts such as Devanagari within their words.
_LETTER = rf"[^\s{_UNSPACED}{_PUNCTUATION}{_EMOJI}]"
_TOKEN = re.compile(rf"{_LETTER}+(?:'{_LETTER}+)*|\S")
_WRITTEN = re.compile(rf"\d+(?:[.,:]\d+)+|{_TOKEN.pattern}")
_ENDING = re.compile(r"(n't|'(?:s|m|d|re|ve|ll))$", re.IGNORECASE)
# Longer than nearly any word of Chinese or Japanese, or of Thai, Lao, Tibetan, Burmese or Khmer.
_PHRASE = re.compile(f"[{_UNSPACED}]{{5}}|[\u0e00-\u109f\u1780-\u17ff]{{14}}")
_BLANK = re.compile(r"<br\s*/?>|[\x00-\x1f\x7f\u200b\ufeff]")


def tokenize(text: str) -> list[str]:
    """Splits text into lower-case words and single punctuation marks.

    HTML line breaks and control characters count as spaces.

    Examples:
        >>> sk.recipes.tokenize("Isn't it GREAT?<br />No.")
        ["isn't", 'it', 'great', '?', 'no', '.']
    """
    text = unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")
    return _TOKEN.findall(_BLANK.sub(" ", text))


def characters(text: str) -> list[str]:
    """Splits text into characters, keeping case. A run of white space becomes one space."""
    return list(" ".join(unicodedata.normalize("NFC", text).split()))


TOKENIZERS: dict[str, Callable[[str], list[str]]] = {
    "spaces": str.split,
    "words": tokenize,
    "characters": characters,
}


def require_spaced(tokens: Iterable[str]) -> None:
    """Raises if most tokens are whole phrases in a script that has no spaces between words."""
    sample = list(itertools.islice(tokens, 100_000))
    phrases = [token for token in sample if _PHRASE.search(token)]
    if 2 * sum(map(len, phrases)) > sum(map(len, sample)):
        problem = (
            f"The text has no spaces between its words, so {quoted(phrases[0], 20)} is one word."
        )
        raise InputError(f"{problem} Pass --tokenizer characters.")


def split_words(text: str) -> list[str]:
    """Splits text into words as Universal Dependencies does, separating English contractions.

    Examples:
        >>> split_words("Ann's isn't $3.50.")
        ['Ann', "'s", 'is', "n't", '$', '3.50', '.']
    """
    text = unicodedata.normalize("NFC", text).replace("\u2019", "'")
    words = _WRITTEN.findall(_BLANK.sub(" ", text))
    return [part for word in words for part in _ENDING.split(word) if part]


class Vocabulary:
    """Maps tokens to ids. Id 0 is ``<unk>``, which stands for every token that is not listed."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = list(dict.fromkeys([UNKNOWN, *tokens]))
        self._ids = {token: i for i, token in enumerate(self.tokens)}

    @classmethod
    def count(cls, texts: Iterable[Sequence[str]], *, size: int, min_count: int = 1) -> Vocabulary:
        """Builds a vocabulary with the most frequent tokens first.

        Args:
            texts: Tokenised texts.
            size: The maximum number of tokens, including ``<unk>``.
            min_count: Tokens that occur fewer times than this are left out.
        """
        counts = collections.Counter(itertools.chain.from_iterable(texts))
        counts.pop(UNKNOWN, None)
        return cls(token for token, n in counts.most_common(size - 1) if n >= min_count)

    def __repr__(self) -> str:
        return f"Vocabulary({len(self):,} tokens)"

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, tokens: Sequence[str]) -> np.ndarray:
        """Returns the int32 id of each token."""
        return np.fromiter(map(self._ids.get, tokens, itertools.repeat(0)), np.int32, len(tokens))
