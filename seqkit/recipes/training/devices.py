"""Data-parallel training over every device of every process."""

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
    """Initialises distributed JAX, if the options ask for it. Call it before any use of JAX."""
    given = options.coordinator, options.num_processes, options.process_id
    if given == (None, None, None) or jax.distributed.is_initialized():
        return
    if options.num_processes is None or options.process_id is None or not options.coordinator:
        raise InputError("--coordinator, --num-processes and --process-id go together. Pass all.")
    if options.process_id >= options.num_processes:
        raise InputError(f"--process-id is {options.process_id}. Number the processes from 0.")
    jax.distributed.initialize(*given)


class Devices:
    """The data-parallel mesh. Each device has a copy of the weights and a shard of each batch.

    Args:
        tuned: Whether to compile with ``sk.compiler_options``.
        deterministic: Whether to make GPU runs bitwise reproducible, as CPU runs always are.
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

    def copy_per_device(self, tree: PyTree) -> PyTree:
        """Gives each device a separate copy, which it can update independently."""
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
        """Sums a tree across devices, inside ``compile``. One device skips this, to save a copy."""
        if self.mesh.size == 1:
            return tree
        return jax.tree.map(
            lambda a: a.sum_over(AXIS) if is_sparse(a) else jax.lax.psum(a, AXIS),
            tree,
            is_leaf=is_sparse,
        )

    def compile(self, function: Callable[..., PyTree], **options: Any) -> jax.stages.Wrapped:
        """Compiles a function ``(shared, per_device) -> (shared, per_device)`` over the mesh.

        ``shared`` is replicated. Of ``per_device``, the function sees only its device's shard.
        """

        def on_device(shared: PyTree, per_device: PyTree) -> PyTree:
            shared, per_device = function(shared, jax.tree.map(lambda leaf: leaf[0], per_device))
            return shared, jax.tree.map(lambda leaf: leaf[None], per_device)

        on_device.__name__ = function.__name__
        specs = self.whole.spec, self.split.spec
        # With check_vma=True, JAX would all-reduce each gradient separately where it is produced.
        mapped = jax.shard_map(
            on_device, mesh=self.mesh, in_specs=specs, out_specs=specs, check_vma=False
        )
        shardings = self.whole, self.split
        return jax.jit(mapped, out_shardings=shardings, compiler_options=self._options, **options)

    @staticmethod
    def _assemble(sharding: NamedSharding, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda a: jax.make_array_from_process_local_data(sharding, a), tree)


def _on_host(tree: PyTree) -> PyTree:
    """Copies to NumPy. It waits first, since XLA aborts on reading a failed allocation."""
    return jax.tree.map(np.array, jax.block_until_ready(tree))
