"""The one kernel: a whole time loop, with its weights in shared memory. Only this imports Pallas.

Rows are independent, so each tile of ``ROWS`` rows runs on its own. Within a tile, a *worker* (one
warpgroup) owns ``UNITS`` hidden units. In each step it multiplies its slice of the weights by the
*message* that the workers sent in the step before, does the pointwise work, and sends its part of
the next message. Forward, the message is ``h``. Backward, it is the gradient of the gates.

The weights are the left operand, since a tensor core wants 64 rows there, but only 8 columns on
the right. So values in registers are ``[UNITS, ROWS]``, the transpose of those in memory.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from seqkit.rnn.fused.steps import ROWS, UNITS, Planes, Step

_AHEAD = 3  # How many steps' inputs are in shared memory, or on their way.
_BLOCK_WEIGHTS = 128 * 1024  # The bytes of weights that leave a block room for the rest.


def sweep(
    step: Step,
    weights: Array,
    cut: Array,
    inputs: Sequence[Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    *,
    reverse: bool,
) -> list[Array]:
    """Runs ``step`` along the time axis.

    Args:
        step: The pointwise work.
        weights: ``[products, hidden, width]``. Product ``k`` is ``message @ weights[k].T``.
        cut: bool ``[time, rows]``: where nothing may come through from the step before. It must be
            true at the first step, whose message is whatever the memory held.
        inputs: Streams ``[time, rows, planes * hidden]``, with ``rows`` a multiple of ``ROWS``.
        outputs: Likewise. The first ``width`` columns of the first are the message.
        reverse: Starts at the end.
    """
    products, hidden, width = weights.shape
    workers = hidden // UNITS
    # Workers in one block talk through its shared memory. A cluster's go through global memory.
    clustered = weights.size * weights.dtype.itemsize > _BLOCK_WEIGHTS
    local = 1 if clustered else workers

    def tiles(stream: Any, *slots: int) -> Any:
        return _shared((local, *slots, stream.shape[-1] // hidden, ROWS, UNITS), stream.dtype)

    planes = sum(stream.shape[-1] // hidden for stream in inputs)
    scratch = {
        "held": _shared((local, products, UNITS, width), weights.dtype),
        "messages": _shared((2, ROWS, width), weights.dtype),
        "arriving": [tiles(stream, _AHEAD) for stream in inputs],
        "leaving": [tiles(stream) for stream in outputs],
        "got_weights": plgpu.Barrier(num_arrivals=products, num_barriers=local),
        "got_inputs": plgpu.Barrier(num_arrivals=planes, num_barriers=local * _AHEAD),
        "got_message": plgpu.Barrier(),
        "all_sent": plgpu.ClusterBarrier(collective_axes=("worker",), num_barriers=2)
        if clustered
        else plgpu.Barrier(num_arrivals=workers, num_barriers=2),
    }

    def recurrence(weights: Any, cut: Any, *streams: Any, **scratch: Any) -> None:
        sources, targets = streams[: len(inputs)], streams[len(inputs) :]
        tile, worker = lax.axis_index("tile"), lax.axis_index("worker")
        place = pl.ds(tile * ROWS, ROWS), worker, 0 if clustered else worker
        _Worker(step, reverse, clustered, *place, weights, cut, sources, targets, **scratch).run()

    mesh: dict[str, Any] = {"num_threads": workers, "thread_name": "worker"}
    if clustered:
        mesh = {"cluster": (workers,), "cluster_names": ("worker",)}
    kernel = plgpu.kernel(
        recurrence,
        out_type=list(outputs),
        scratch_types=scratch,
        grid=(cut.shape[1] // ROWS,),
        grid_names=("tile",),
        compiler_params=plgpu.CompilerParams(approx_math=True),
        **mesh,
    )
    return list(kernel(weights, cut.astype(jnp.int32), *inputs))


@dataclasses.dataclass(frozen=True)
class _Worker:
    """One warpgroup's program. Turn ``i`` is its ``i``-th step, in the order of travel."""

    step: Step
    reverse: bool
    clustered: bool
    rows: Any
    number: Any
    """Among the tile's workers."""
    me: Any
    """Among the block's."""
    # Global memory.
    weights: Any
    cut: Any
    sources: Sequence[Any]
    targets: Sequence[Any]
    # Shared memory.
    held: Any
    messages: Any
    arriving: Sequence[Any]
    leaving: Sequence[Any]
    # Barriers.
    got_weights: Any
    got_inputs: Any
    got_message: Any
    all_sent: Any

    @property
    def time(self) -> int:
        return self.cut.shape[0]

    def run(self) -> None:
        for k in range(self.weights.shape[0]):
            own = self.weights.at[k, self._units(0)]
            plgpu.copy_gmem_to_smem(own, self.held.at[self.me, k], self.got_weights.at[self.me])
        for i in range(min(_AHEAD, self.time)):
            self._prefetch(i)
        plgpu.barrier_wait(self.got_weights.at[self.me])
        carry = plgpu.layout_cast(jnp.zeros((UNITS, ROWS), jnp.float32), plgpu.Layout.WGMMA)
        lax.fori_loop(jnp.int32(0), jnp.int32(self.time), self._turn, (carry, self._flags(0)))
        plgpu.wait_smem_to_gmem(0)

    def _turn(self, i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Asked for now and used next turn, so that nothing waits for global memory.
        flags = self._flags(jnp.minimum(i + 1, self.time - 1))
        sums = [plgpu.ACC((UNITS, ROWS), jnp.float32)] * self.weights.shape[0]
        carry, results = pl.run_scoped(functools.partial(self._compute, i, *state), *sums)
        # The others are waiting for the message, so all else happens while it travels.
        if not self.clustered:
            self._share(i, results[0])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # Last turn's stores have left.
        for buffer, target, planes in zip(self.leaving, self.targets, results, strict=True):
            self._store(i, buffer.at[self.me], target, planes)
        pl.when(i + _AHEAD < self.time)(lambda: self._prefetch(i + _AHEAD))
        if self.clustered:
            self._exchange(i, later_stores=sum(map(len, results[1:])))
        else:
            plgpu.barrier_wait(self.all_sent.at[_slot(i, 2)])
        return carry, flags

    def _compute(self, i: Array, carry: Array, flags: Array, *sums: Any) -> Any:
        for k, total in enumerate(sums):
            plgpu.wgmma(total, self.held.at[self.me, k], self.messages.at[_slot(i, 2)].T)
        slot = _slot(i, _AHEAD)
        plgpu.barrier_wait(self.got_inputs.at[self.me * _AHEAD + slot])
        inputs = [
            [_read(ring.at[self.me, slot, k]) for k in range(ring.shape[2])]
            for ring in self.arriving
        ]
        cut = lax.broadcast_in_dim(flags, (UNITS, ROWS), (1,)) != 0
        return self.step(carry, cut, inputs, lambda: [total[...] for total in sums])

    def _share(self, i: Array, planes: Planes) -> None:
        """Writes this worker's part of the message where the block's next products will read it."""
        for k in range(self.messages.shape[-1] // self.weights.shape[1]):
            _write(self.messages.at[_slot(i + 1, 2), :, self._units(k)], planes[k])
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.all_sent.at[_slot(i, 2)])

    def _exchange(self, i: Array, later_stores: int) -> None:
        """Waits until every block's part of the message is in global memory, and fetches it all."""
        plgpu.wait_smem_to_gmem(later_stores)
        plgpu.barrier_arrive(self.all_sent.at[_slot(i, 2)])
        plgpu.barrier_wait(self.all_sent.at[_slot(i, 2)])
        whole = self.targets[0].at[self._time_of(i), self.rows, : self.messages.shape[-1]]
        plgpu.copy_gmem_to_smem(whole, self.messages.at[_slot(i + 1, 2)], self.got_message)
        plgpu.barrier_wait(self.got_message)

    def _store(self, i: Array, buffer: Any, target: Any, planes: Planes) -> None:
        for k, plane in enumerate(planes):
            _write(buffer.at[k], plane)
        # This also orders the turn's reads of its inputs before the prefetch that replaces them.
        plgpu.commit_smem()
        for k in range(len(planes)):
            plgpu.copy_smem_to_gmem(buffer.at[k], self._tile(target, i, k))

    def _prefetch(self, i: Any) -> None:
        slot = _slot(i, _AHEAD)
        barrier = self.got_inputs.at[self.me * _AHEAD + slot]
        for source, ring in zip(self.sources, self.arriving, strict=True):
            for k in range(ring.shape[2]):
                plgpu.copy_gmem_to_smem(
                    self._tile(source, i, k), ring.at[self.me, slot, k], barrier
                )

    def _flags(self, i: Any) -> Array:
        flags = self.cut.at[self._time_of(i), self.rows]
        return plgpu.load(flags, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)

    def _tile(self, stream: Any, i: Any, plane: int) -> Any:
        return stream.at[self._time_of(i), self.rows, self._units(plane)]

    def _units(self, plane: int) -> Any:
        return pl.ds(plane * self.weights.shape[1] + self.number * UNITS, UNITS)

    def _time_of(self, i: Any) -> Any:
        return self.time - 1 - i if self.reverse else i


def _slot(i: Any, slots: int) -> Any:
    return i % slots if isinstance(i, int) else lax.rem(i, jnp.int32(slots))


def _shared(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory in 128-byte swizzled tiles, which the tensor cores and the copy engine suit."""
    transforms = plgpu.TilingTransform((8, 128 // dtype.itemsize)), plgpu.SwizzleTransform(128)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def _read(tile: Any) -> Array:
    value = plgpu.load(tile.T, layout=plgpu.Layout.WGMMA, optimized=False)
    return value.astype(jnp.float32)


def _write(tile: Any, value: Array) -> None:
    tile.T[...] = plgpu.layout_cast(value.astype(tile.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
