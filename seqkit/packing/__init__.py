"""Batches made on the host, in NumPy."""

from seqkit.packing.lists import pack, unpack

__all__ = ["pack", "unpack"]
