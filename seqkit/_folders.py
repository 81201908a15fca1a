"""What must hold of a folder that is written to: it is local, and has one writer at a time."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path


def is_url(path: str | os.PathLike[str]) -> bool:
    """``Path`` would take ``gs://bucket`` for a local folder named ``gs:``."""
    return bool(re.match(r"\w\w+:/", Path(path).as_posix()))


@contextlib.contextmanager
def locked(folder: Path, *, wait: bool) -> Iterator[None]:
    """Makes a folder, and keeps other writers out of it. The system frees a killed process's lock.

    Raises:
        BlockingIOError: If another has it, and ``wait`` is false.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        try:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except (ImportError, OSError):
            pass  # Windows and some network file systems have no such lock. Saving matters more.
        yield
