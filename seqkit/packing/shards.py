"""Divides the rows of each batch among devices, and the devices among processes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from seqkit._base import checks
from seqkit._base.arrays import PyTree


class Shards(NamedTuple):
    total: int
    local: range
    """This process's shards."""
    stacked: bool
    """Whether a batch has a leading axis over them."""

    @staticmethod
    def of(num_shards: int | None, process_index: int, process_count: int) -> "Shards":
        count = checks.integer("process_count", process_count)
        index = checks.integer("process_index", process_index, minimum=0)
        total = count if num_shards is None else checks.integer("num_shards", num_shards)
        if index >= count:
            raise ValueError(f"process_index is {index}. Pass one below process_count={count}.")
        if total % count:
            raise ValueError(
                f"num_shards is {total}, but it counts the devices of all processes. "
                f"Pass a multiple of process_count={count}."
            )
        each = total // count
        return Shards(total, range(index * each, (index + 1) * each), num_shards is not None)

    def rows_each(self, rows: int) -> int:
        return -(-rows // self.total)

    def collect(self, make: Callable[[int], PyTree]) -> PyTree:
        """Makes each local shard, and stacks them if there is to be an axis for that."""
        parts = [make(shard) for shard in self.local]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *parts) if self.stacked else parts[0]
