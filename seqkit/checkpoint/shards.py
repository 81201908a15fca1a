"""Writes and reads this process's shards of arrays with Orbax, and takes their checksums.

Nothing here waits for another process. Orbax's ``Checkpointer`` would, even for one that has
failed, so its handler is called directly.
"""

import contextlib
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax.sharding import Sharding

from seqkit._base.arrays import AnyArray
from seqkit.checkpoint import checksums

if TYPE_CHECKING:
    import orbax.checkpoint as ocp

# A reader fetches whole chunks, so this bounds what it reads beyond the edge of its own shard.
_CHUNK_BYTES = 2**25

Terms = list[tuple[int, int]]
"""For each of an array's shards: which replica it belongs to, and its term of the CRC-32."""


def write(folder: Path, arrays: dict[str, AnyArray]) -> None:
    """Writes this process's part of the first replica of each array. Process 0 writes NumPy's."""
    import orbax.checkpoint as ocp  # It takes seconds to import.

    chunks = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    with _as_os_error(folder), _handler() as handler:
        handler.save(folder.resolve(), args=ocp.args.PyTreeSave(arrays, chunks))


def merge(folder: Path) -> None:
    """Writes one index of what all the processes wrote. It copies no array."""
    with _as_os_error(folder), _handler() as handler:
        handler.finalize(folder.resolve())


def read(folder: Path, wanted: dict[str, Sharding | None]) -> dict[str, AnyArray]:
    """Reads this process's shards of some arrays. With None, it reads the whole into NumPy."""
    import orbax.checkpoint as ocp

    how = {
        key: ocp.ArrayRestoreArgs(sharding=sharding) if sharding else ocp.RestoreArgs(np.ndarray)
        for key, sharding in wanted.items()
    }
    request = ocp.args.PyTreeRestore(dict.fromkeys(wanted, 0), how, partial_restore=True)
    with _handler() as handler:
        return handler.restore(folder.resolve(), args=request)


def terms(array: jax.Array) -> Terms:
    """The terms of the shards that this process holds. Its later replicas copy its first's."""
    shards = sorted(array.addressable_shards, key=lambda shard: shard.replica_id)
    found: dict[str, int] = {}
    for shard in shards:
        if (place := str(shard.index)) not in found:
            found[place] = checksums.term(np.asarray(shard.data), shard.index, array.shape)
    return [(shard.replica_id, found[str(shard.index)]) for shard in shards]


def crc32s(array: jax.Array, by_process: Iterable[Terms]) -> list[int]:
    """The CRC-32 of each replica of an array, in order, from the terms of all of its shards."""
    replicas = defaultdict(list)
    for found in by_process:
        for replica, term in found:
            replicas[replica].append(term)
    return [checksums.combined(replicas[replica], array.nbytes) for replica in sorted(replicas)]


def _handler() -> "contextlib.closing[ocp.PyTreeCheckpointHandler]":
    import orbax.checkpoint as ocp

    # Replicas may differ by rounding, so Orbax must not mix them: the checksum is the first one's.
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler()),
        (jax.Array, ocp.type_handlers.ArrayHandler(replica_id=0, use_replica_parallel=False)),
    )
    alone = ocp.options.MultiprocessingOptions(active_processes={jax.process_index()})
    return contextlib.closing(
        ocp.PyTreeCheckpointHandler(type_handler_registry=registry, multiprocessing_options=alone)
    )


@contextlib.contextmanager
def _as_os_error(folder: Path) -> Iterator[None]:
    """Converts TensorStore's ``ValueError`` for a failed write into an ``OSError``.

    It also silences the traceback that each of Orbax's threads would log.
    """

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    (logger := logging.getLogger("absl")).addFilter(has_no_traceback)
    try:
        yield
    except ValueError as error:
        if code := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(folder)) from error
        raise
    finally:
        logger.removeFilter(has_no_traceback)
