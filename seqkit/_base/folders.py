"""Checks that an output folder is local, and locks it against other writers."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path


def is_url(path: str | os.PathLike[str]) -> bool:
    """Whether the path is a URL. ``Path`` would take ``gs://bucket`` for a folder named ``gs:``."""
    return bool(re.match(r"\w\w+:/", Path(path).as_posix()))


@contextlib.contextmanager
def locked(folder: Path, *, wait: bool) -> Iterator[None]:
    """Creates a folder and holds its write lock. The system frees the lock of a killed process.

    Raises:
        filelock.Timeout: If another process holds the lock, and ``wait`` is false.
    """
    import filelock  # It imports asyncio, which would slow down importing seqkit.

    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(folder / ".lock", blocking=wait))
        except OSError as error:
            # Some network file systems refuse every lock, and saving matters more.
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        yield
