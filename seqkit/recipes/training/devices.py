"""Spreads a recipe over every device of every process."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from seqkit._base.arrays import PyTree
from seqkit._base.hardware import compiler_options
from seqkit.optim.rows import is_sparse
from seqkit.recipes.errors import InputError
from seqkit.recipes.options import RunOptions

AXIS = "data"
_PREFETCHED = 2


def connect(options: RunOptions) -> None:
    """Joins the other processes, if the options name any. It must precede all use of JAX."""
    given = options.coordinator, options.num_processes, options.process_id
    if given == (None, None, None) or jax.distributed.is_initialized():
        return
    if options.num_processes is None or options.process_id is None or not options.coordinator:
        raise InputError("--coordinator, --num-processes and --process-id go together. Pass all.")
    if options.process_id >= options.num_processes:
        raise InputError(f"--process-id is {options.process_id}. Number the processes from 0.")
    jax.distributed.initialize(*given)


class Devices:
    """Each device gets a copy of the weights, and a shard of each batch.

    Args:
        tuned: Compiles with ``sk.compiler_options``.
        deterministic: Has a GPU give the same bits in every run, as a CPU always does.
    """

    def __init__(
        self,
        devices: Iterable[object] | None = None,
        *,
        tuned: bool = True,
        deterministic: bool = False,
    ) -> None:
        self.mesh = Mesh(np.array(list(devices or jax.devices())), (AXIS,))
        self.whole = NamedSharding(self.mesh, PartitionSpec())
        self.split = NamedSharding(self.mesh, PartitionSpec(AXIS))
        platform = self.mesh.devices.flat[0].platform
        self._options = compiler_options(platform) if tuned else {}
        if deterministic and platform == "gpu":
            self._options["xla_gpu_deterministic_ops"] = True

    @property
    def shares(self) -> dict[str, int]:
        """The arguments with which ``sk.batches`` and ``sk.chunks`` make this process's shards."""
        return {
            "num_shards": self.mesh.size,
            "process_index": jax.process_index(),
            "process_count": jax.process_count(),
        }

    def replicate(self, tree: PyTree) -> PyTree:
        return self._assemble(self.whole, _on_host(tree))

    def one_each(self, tree: PyTree) -> PyTree:
        """A copy for each device, which each may then change in its own way."""
        count, tree = len(self.mesh.local_devices), _on_host(tree)
        return self._assemble(self.split, jax.tree.map(lambda a: np.stack([a] * count), tree))

    def prefetch(self, batches: Iterable[PyTree]) -> Iterator[PyTree]:
        """Copies each batch to the devices a little before it is needed."""
        ready: collections.deque[PyTree] = collections.deque()
        for batch in batches:
            ready.append(self._assemble(self.split, batch))
            if len(ready) > _PREFETCHED:
                yield ready.popleft()
        yield from ready

    def summed(self, tree: PyTree) -> PyTree:
        """Adds up each device's own, within ``compile``. A sum over one would still copy."""
        if self.mesh.size == 1:
            return tree
        return jax.tree.map(
            lambda a: a.sum_over(AXIS) if is_sparse(a) else jax.lax.psum(a, AXIS),
            tree,
            is_leaf=is_sparse,
        )

    def compile(self, function: Callable[..., PyTree], **options: Any) -> jax.stages.Wrapped:
        """Compiles ``(shared, own) -> (shared, own)``, in which ``own`` is one device's part."""

        def on_device(shared: PyTree, own: PyTree) -> PyTree:
            shared, own = function(shared, jax.tree.map(lambda leaf: leaf[0], own))
            return shared, jax.tree.map(lambda leaf: leaf[None], own)

        on_device.__name__ = function.__name__
        specs = self.whole.spec, self.split.spec
        # With its checks on, JAX would sum each gradient across devices wherever it arises.
        mapped = jax.shard_map(
            on_device, mesh=self.mesh, in_specs=specs, out_specs=specs, check_vma=False
        )
        shardings = self.whole, self.split
        return jax.jit(mapped, out_shardings=shardings, compiler_options=self._options, **options)

    @staticmethod
    def _assemble(sharding: NamedSharding, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda a: jax.make_array_from_process_local_data(sharding, a), tree)


def _on_host(tree: PyTree) -> PyTree:
    """Waits first, since XLA aborts if NumPy reads an array that there was no memory for."""
    return jax.tree.map(np.array, jax.block_until_ready(tree))
