"""The errors and warnings that the command line reports in one line."""

import warnings
from pathlib import Path


class InputError(ValueError):
    """Something wrong with a user's file or option. The message names the place and a remedy."""

    def __init__(self, problem: str, path: Path | str | None = None, line: int | None = None):
        super().__init__(_placed(problem, path, line))


class InputWarning(UserWarning):
    """A file was read, but perhaps not as its author meant. The message says where, and how."""


def warn(doubt: str, path: Path | str, line: int | None = None) -> None:
    warnings.warn(_placed(doubt, path, line), InputWarning, stacklevel=2)


def quoted(text: object, limit: int = 40) -> str:
    """A user's text, cut short and escaped, so that it can stand in a one-line message."""
    text = str(text)
    return repr(text if len(text) <= limit else text[:limit] + "...")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _placed(message: str, path: Path | str | None, line: int | None) -> str:
    place = "" if path is None else f"{path}: " if line is None else f"{path}, line {line}: "
    return " ".join(f"{place}{message}".splitlines())
