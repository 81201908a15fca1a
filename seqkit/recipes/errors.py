"""The error that the command line reports in one line."""

from pathlib import Path


class InputError(ValueError):
    """Something wrong with a user's file or option. The message names the place and a remedy."""

    def __init__(self, problem: str, path: Path | str | None = None, line: int | None = None):
        place = "" if path is None else f"{path}: " if line is None else f"{path}, line {line}: "
        super().__init__(" ".join(f"{place}{problem}".splitlines()))


def quoted(text: object, limit: int = 40) -> str:
    """A user's text, cut short and escaped, so that it can stand in a one-line message."""
    text = str(text)
    return repr(text if len(text) <= limit else text[:limit] + "...")
