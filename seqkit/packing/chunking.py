"""``sk.chunks``: cuts one long sequence into chunks, for truncated backpropagation through time.

For many separate examples that arrive from an iterable, see ``streaming``.
"""

import functools

import jax
import numpy as np

from seqkit._base import checks
from seqkit._base.arrays import PyTree, is_concrete
from seqkit.packing.batching import Epoch
from seqkit.packing.sequences import Sequences
from seqkit.packing.shards import Shards
from seqkit.ragged import Ragged


def chunks(
    stream: PyTree,
    *,
    rows: int,
    time: int,
    num_shards: int | None = None,
    process_index: int = 0,
    process_count: int = 1,
) -> Epoch[Ragged]:
    """Cuts one long sequence into ``rows`` even parts, and yields them ``time`` steps at a time.

    This is the usual batching for truncated backpropagation through time. Row ``r`` of each chunk
    is sequence ``r``, and continues row ``r`` of the previous chunk, so one chunk's final state is
    the next one's initial state. Nothing is dropped: the last chunk is padded to the same shape.

    Args:
        stream: The sequence, ``[steps, ...]``, or a pytree of such arrays. For next-token
            prediction, pass the pair ``(tokens[:-1], tokens[1:])``.
        rows: How many parts to read in parallel.
        time: The steps in a chunk.
        num_shards: Divides the rows among devices, as in ``batches``.
        process_index: As in ``batches``.
        process_count: As in ``batches``.

    Returns:
        An iterator, with a length, of batches of NumPy arrays.

    Examples:
        >>> [x.values.tolist() for x in sk.chunks(np.arange(1, 8), rows=2, time=3)]
        [[[1, 2, 3], [5, 6, 7]], [[4, 0, 0], [0, 0, 0]]]
    """
    rows, time = checks.integer("rows", rows), checks.integer("time", time)
    if not is_concrete(stream):
        raise TypeError("stream is traced, but chunks runs on the host. Call it outside jit.")
    stream, steps = checks.table("stream", stream, "steps")
    each = np.arange(rows)
    whole = Sequences.end_to_end(
        jax.tree.map(np.asarray, stream), steps // rows + (each < steps % rows)
    )

    shards = Shards.of(num_shards, process_index, process_count)
    height = shards.rows_each(rows)

    def make(chunk: int, shard: int) -> Ragged:
        lengths = np.clip(whole.lengths - chunk * time, 0, time)
        part = Sequences(whole.values, whole.starts + chunk * time, lengths)
        shard_rows = each[each // height == shard]
        return part.lay_out(shard_rows, shard_rows % height, (height, time), rows, shard_rows)

    count = -(-int(whole.lengths[0]) // time)
    return Epoch(count, lambda chunk: shards.collect(functools.partial(make, chunk)))
