"""Finds a table's text and label columns, and normalises the spelling of labels."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from seqkit.recipes.errors import InputError, quoted

# The usual column names. The first of each list is preferred, and the rest rank equally.
_NAMES = {
    "text": "text review sentence comment tweet content document body phrase message reviewtext",
    "label": "label sentiment class category target polarity rating stars labels y",
}
_MISSING = ("", "nan", "n/a", "null")
_SPREADSHEET_ERROR = re.compile(r"#[^a-z\s]+[!?]|#(?i:n/a)|#N[./]?[BDV]|###+|Err:\d{3}")


class Example(NamedTuple):
    """A text, its label if it has one, and where it was read."""

    text: str
    label: str
    path: Path
    line: int | None


def example(text: str, label: str | None, path: Path, line: int | None) -> Example:
    if label is not None and normalise_label(require_value(label, path, line)) in _MISSING:
        raise InputError("has no label. Give it one, or remove the row.", path, line)
    return Example(text, normalise_label(label or ""), path, line)


def require_value(label: str, path: Path, line: int | None) -> str:
    if _SPREADSHEET_ERROR.fullmatch(label.strip()):
        raise InputError(f"{quoted(label)} is a spreadsheet's error. Fix that cell.", path, line)
    return label


def normalise_label(label: str) -> str:
    """Normalises a label: ``Pos``, ``pos `` and ``pos.`` are equal, as are ``+1`` and ``1.0``."""
    label = unicodedata.normalize("NFKC", label).replace("\N{MINUS SIGN}", "-")
    label = " ".join("".join(c for c in label if unicodedata.category(c) != "Cf").split())
    whole = re.fullmatch(r"\+?(-?\d+)([.,]0{0,2})?", label)
    return whole[1] if whole else re.sub(r"(?<=\w)\.$", "", label.casefold())


class ColumnIndices(NamedTuple):
    """The indices of the text columns and of the label column."""

    texts: list[int]
    label: int | None

    def reach(self, width: int) -> int:
        """Widens ``width`` to include these columns, whose cells may be empty in the first row."""
        return max(width, *(i + 1 for i in (*self.texts, self.label or 0)))


@dataclasses.dataclass(frozen=True)
class Columns:
    """The user's options for reading a table. A column that is not given is found by name."""

    text: str | None = None
    label: str | None = None
    quote: str | None = None
    header: str | None = None
    labelled: bool = True
    likely_text: str | None = None  # When predicting: the text columns that training used.

    @property
    def given(self) -> list[str | None]:
        return [self.text, self.label] if self.labelled else [self.text]

    @property
    def by_position(self) -> bool:
        return all(map(_is_position, self.given))

    def find(self, names: Sequence[str], path: Path, line: int) -> ColumnIndices | None:
        """Locates the text and label columns among ``names``, or returns None."""
        texts = self._matches("text", names)
        labels = self._matches("label", names) if self.labelled else None
        if not texts or labels == [] or texts == labels:
            return None
        for kind, matches in (*(("text", m) for m in texts), *(("label", m) for m in labels or ())):
            if len(matches) > 1:
                either = " or ".join(quoted(names[i]) for i in matches)
                remedy = f"Give one name or position with --{kind}-column."
                raise InputError(f"the {kind} could be {either}. {remedy}", path, line)
        return ColumnIndices([i for (i,) in texts], labels[0][0] if labels else None)

    def missing(self, names: Sequence[str], path: Path, line: int, more: str = "") -> InputError:
        sought = list(_NAMES) if self.labelled else ["text"]
        kinds = [kind for kind in sought if not self._matches(kind, names)] or sought[-1:]
        wanted = " or ".join(quoted(getattr(self, kind) or kind) for kind in kinds)
        options = " and ".join(f"--{kind}-column" for kind in kinds)
        found = ", ".join(quoted(name, 20) for name in names[:8])
        remedy = f"Give a name, or a position from 1, with {options}.{more}"
        return InputError(f"no {wanted} among {found}. {remedy}", path, line)

    def _matches(self, kind: str, names: Sequence[str]) -> list[list[int]]:
        """Returns the candidate indices of each requested column."""
        keys, usual = [_key(name) for name in names], _NAMES[kind].split()

        def named(parts: Sequence[str]) -> list[list[int]]:
            return [[i for i, key in enumerate(keys) if key == _key(part)] for part in parts]

        if (given := getattr(self, kind)) is None:
            likely = self.likely_text if not _is_position(self.likely_text) else None
            tiers = [named([likely]), named(likely.split(","))] if likely else []
            tiers += [named(usual[:1]), [[i for i, key in enumerate(keys) if key in usual]]]
        else:
            parts = given.split(",") if kind == "text" else [given]
            tiers = [named([given]), named(parts)]
            # Digits are column names only in a header like pandas' default: 0,1,2.
            if _is_position(given):
                places = [[int(part) - 1] * (0 < int(part) <= len(names)) for part in parts]
                tiers = [named(parts), places] if is_numbering(names) else [places, named(parts)]
        return next(filter(all, tiers), [])


def _is_position(given: str | None) -> bool:
    return bool(given and re.fullmatch(r"\d{1,9}(, ?\d{1,9})*", given))


def is_numbering(names: Sequence[str]) -> bool:
    return all(name == str(i) for i, name in enumerate(filter(None, names)))


def is_usual(name: str) -> bool:
    return any(_key(name) in names.split() for names in _NAMES.values())


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
