"""The errors and warnings that the command line reports in one line."""

import warnings
from pathlib import Path


class InputError(ValueError):
    """A problem with a file or an option. The message gives its location and a remedy."""

    def __init__(self, problem: str, path: Path | str | None = None, line: int | None = None):
        super().__init__(_with_location(problem, path, line))


class InputWarning(UserWarning):
    """A file was read, but was ambiguous. The message says where, and how it was interpreted."""


def warn(message: str, path: Path | str, line: int | None = None) -> None:
    warnings.warn(_with_location(message, path, line), InputWarning, stacklevel=2)


def quoted(text: object, limit: int = 40) -> str:
    """Truncates and escapes a user's text for a one-line message."""
    text = str(text)
    return repr(text if len(text) <= limit else text[:limit] + "...")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _with_location(message: str, path: Path | str | None, line: int | None) -> str:
    place = "" if path is None else f"{path}: " if line is None else f"{path}, line {line}: "
    return " ".join(f"{place}{message}".splitlines())
