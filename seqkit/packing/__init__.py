"""Makes batches on the host, in NumPy.

The public functions are in these modules:

- ``lists``: ``pack`` and ``unpack``, between a list of sequences and one batch.
- ``nesting``: the same for nested sequences.
- ``batching``: ``batches``, one epoch of a data set of known size.
- ``streaming``: ``stream``, batches from an iterable of many examples, in bounded memory.
- ``chunking``: ``chunks``, one very long sequence cut up for truncated backpropagation.
- ``tables``: ``from_table``, sequences from a table with a row for each step.
"""

from seqkit.packing.lists import pack, unpack

__all__ = ["pack", "unpack"]
