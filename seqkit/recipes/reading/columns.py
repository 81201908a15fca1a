"""Which field is the text, which is the label, and how labels are spelled."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from seqkit.recipes.errors import InputError, quoted

# The first name of each kind wins over the others, which rank alike.
_NAMES = {
    "text": "text review sentence comment tweet content document body phrase message reviewtext",
    "label": "label sentiment class category target polarity rating stars labels y",
}
_MISSING = ("", "nan", "n/a", "#n/a", "null")


class Example(NamedTuple):
    """A labelled text, and where it was read."""

    text: str
    label: str
    path: Path | str
    line: int | None


def example(text: str, label: str, path: Path | str, line: int | None) -> Example:
    if (label := plain_label(label)) in _MISSING:
        raise InputError("has no label. Give it one, or remove the row.", path, line)
    return Example(text, label, path, line)


def plain_label(label: str) -> str:
    """One spelling for ``Pos``, ``pos `` and ``pos.``, and one for ``1``, ``+1`` and ``1.0``."""
    label = unicodedata.normalize("NFKC", label).replace("\N{MINUS SIGN}", "-")
    label = " ".join("".join(c for c in label if unicodedata.category(c) != "Cf").split())
    whole = re.fullmatch(r"\+?(-?\d+)([.,]0{0,2})?", label)
    return whole[1] if whole else re.sub(r"(?<=\w)\.$", "", label.casefold())


@dataclasses.dataclass(frozen=True)
class Columns:
    """The names that the user gave. Where there is none, the usual names are looked for.

    Attributes:
        labelled: False for new texts. The text's place then stands in for the label's.
        likely_text: A name to try before the usual ones.
    """

    text: str | None = None
    label: str | None = None
    labelled: bool = True
    likely_text: str | None = None

    def find(self, names: Sequence[str], path: Path, line: int) -> tuple[int, int] | None:
        """The places of the text and the label among ``names``, or None if they are not there."""
        texts = self._matches("text", names)
        labels = self._matches("label", names) if self.labelled else texts
        if not texts or not labels or (self.labelled and texts == labels):
            return None
        for kind, matches in (("text", texts), ("label", labels)):
            if len(matches) > 1:
                either = " or ".join(quoted(names[i]) for i in matches)
                raise InputError(
                    f"the {kind} could be {either}. Name one, and only one, with --{kind}-column.",
                    path,
                    line,
                )
        return texts[0], labels[0]

    def missing(self, names: Sequence[str], path: Path, line: int) -> InputError:
        sought = list(_NAMES) if self.labelled else ["text"]
        kinds = [kind for kind in sought if not self._matches(kind, names)] or sought[-1:]
        wanted = " or ".join(quoted(getattr(self, kind) or kind) for kind in kinds)
        options = " and ".join(f"--{kind}-column" for kind in kinds)
        found = ", ".join(quoted(name, 20) for name in names[:8])
        return InputError(
            f"no {wanted} among {found}. Name the right one with {options}.", path, line
        )

    def _matches(self, kind: str, names: Sequence[str]) -> list[int]:
        given, usual = getattr(self, kind), _NAMES[kind].split()
        keys = [_key(name) for name in names]
        likely = [_key(self.likely_text)] if kind == "text" and self.likely_text else []
        tiers = [likely, usual[:1], usual] if given is None else [[_key(given)]]
        found = ([i for i, key in enumerate(keys) if key in tier] for tier in tiers)
        return next(filter(None, found), [])


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
