"""What must hold of a folder that is written to: it is local, and has one writer at a time."""

import contextlib
import errno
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
        filelock.Timeout: If another has it, and ``wait`` is false.
    """
    import filelock  # It brings in asyncio, which would slow down importing seqkit.

    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(folder / ".lock", blocking=wait))
        except OSError as error:
            # Some network file systems refuse every lock, and saving matters more.
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        yield
