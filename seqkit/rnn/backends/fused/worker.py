"""The kernel's body: what one warpgroup does.

The weights are the left operand of each matmul, since a tensor core needs 64 rows on the left but
only 8 columns on the right. Values in registers are therefore ``[UNITS, ROWS]``, the transpose of
their layout in memory.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import llvm

from seqkit.rnn.backends.fused.steps import ROWS, UNITS, Planes, Step

Index: TypeAlias = int | Array
Ref: TypeAlias = Any
"""Memory or a barrier, or a view of either. Pallas has no one public type for those."""

AHEAD = 3
"""The prefetch depth: how many steps' inputs are in shared memory or being copied there."""

# The copy engine (TMA) uses PTX's async proxy, so it needs a fence on each side of the barrier.
_CLUSTER_FENCE = """
fence.proxy.async.global;
barrier.cluster.arrive.release;
barrier.cluster.wait.acquire;
fence.proxy.async.global;
"""

_load: Any = plgpu.load  # The oldest JAX, against which mypy runs, gives it another signature.


@dataclasses.dataclass(frozen=True)
class Worker:
    """One warpgroup's program. Iteration ``i`` is time ``i``, or ``time - 1 - i`` in reverse."""

    step: Step
    reverse: bool
    clustered: bool
    paired: bool
    # Global memory.
    weights: Ref
    cut: Ref
    sources: Sequence[Ref]
    targets: Sequence[Ref]
    partial_sums: Ref
    """Where each of two paired workers writes its half of the matmul's sum."""
    # Shared memory.
    smem_weights: Ref
    messages: Ref
    input_buffers: Sequence[Ref]
    output_buffers: Sequence[Ref]
    partial_sum_buffers: Ref
    # Barriers.
    got_weights: Ref
    got_inputs: Ref
    got_message: Ref
    all_sent: Ref

    @property
    def time(self) -> int:
        return self.cut.shape[0]

    @property
    def me(self) -> Index:
        """This worker's index within its thread block."""
        return 0 if self.clustered else lax.axis_index("worker")

    @property
    def rows(self) -> pl.Slice | slice:
        return pl.ds(lax.axis_index("tile") * ROWS, ROWS)

    @property
    def half(self) -> Index:
        return _slot(lax.axis_index("worker"), 2) if self.paired else 0

    @property
    def columns(self) -> pl.Slice | slice:
        """The part of the message that this worker multiplies."""
        width = self.messages.shape[-1]
        return pl.ds(self.half * width, width)

    def run(self) -> None:
        for k in range(self.weights.shape[0]):
            weight_slice = self.weights.at[k, self._units(0), self.columns]
            plgpu.copy_gmem_to_smem(
                weight_slice, self.smem_weights.at[self.me, k], self.got_weights.at[self.me]
            )
        for i in range(AHEAD):
            self._prefetch(i)
        plgpu.barrier_wait(self.got_weights.at[self.me])
        zeros = plgpu.layout_cast(jnp.zeros((UNITS, ROWS), jnp.float32), plgpu.Layout.WGMMA)
        state = zeros, self._flags(0), self._inputs(0), [zeros] * self.weights.shape[0]
        lax.fori_loop(jnp.int32(0), jnp.int32(self.time), self._iteration, state)
        # No copy may still be in flight when the block ends.
        for i in range(self.time + 1, self.time + AHEAD):
            plgpu.barrier_wait(self._inputs_barrier(i))
        plgpu.wait_smem_to_gmem(0)

    def _iteration(self, i: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        """Runs one step, and prepares the next. Copies overlap with the matmuls."""
        carry, flags, inputs, products = state
        next_flags = self._flags(i + 1)
        cut = lax.broadcast_in_dim(flags, (UNITS, ROWS), (1,)) != 0
        carry, results = self.step(carry, cut, inputs, products)
        message = self.messages.at[_slot(i, 2)]
        if self.clustered:
            pl.when(self.half == 0)(lambda: self._store(i, results))
            plgpu.wait_smem_to_gmem(sum(map(len, results[1:])))  # The message is stored first.
            sent = self.targets[0].at[self._time_of(i), self.rows, self.columns]
            self._fetch_once_all_sent(_slot(i, 2), sent, message)
        else:
            self._share(_slot(i, 2), results[0], message)

        def multiply(*sums: Ref) -> tuple[Sequence[Planes], Planes]:
            for k, total in enumerate(sums):
                plgpu.wgmma(total, self.smem_weights.at[self.me, k], message.T)
            if not self.clustered:
                self._store(i, results)
            plgpu.commit_smem()  # Every thread has read the inputs that the prefetch replaces.
            self._prefetch(i + AHEAD)
            return self._inputs(i + 1), [total[...] for total in sums]

        sums = [plgpu.ACC((UNITS, ROWS), jnp.float32)] * len(products)
        inputs, products = pl.run_scoped(multiply, *sums)
        return carry, next_flags, inputs, self._add_partner_sums(products)

    def _add_partner_sums(self, products: Planes) -> Planes:
        """Adds the partner's partial sums, if workers are paired. Both get identical results."""
        if not self.paired:
            return products
        tile, worker = lax.axis_index("tile"), lax.axis_index("worker")
        for k, product in enumerate(products):
            _write(self.partial_sum_buffers.at[0, k], product)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(self.partial_sum_buffers.at[0], self.partial_sums.at[tile, worker])
        plgpu.wait_smem_to_gmem(0)
        self._fetch_once_all_sent(
            2, self.partial_sums.at[tile, worker ^ 1], self.partial_sum_buffers.at[1]
        )
        return [
            product + _read(self.partial_sum_buffers.at[1, k]) for k, product in enumerate(products)
        ]

    def _share(self, barrier: Index, planes: Planes, message: Ref) -> None:
        """Writes this worker's part of a message to shared memory, and waits for the others."""
        for k in range(message.shape[-1] // self.weights.shape[1]):
            _write(message.at[:, self._units(k)], planes[k])
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.all_sent.at[barrier])
        plgpu.barrier_wait(self.all_sent.at[barrier])

    def _fetch_once_all_sent(self, barrier: Index, source: Ref, buffer: Ref) -> None:
        """Signals that this block's store is done, waits for the whole cluster, and then reads."""
        plgpu.barrier_arrive(self.all_sent.at[barrier])
        _order_global_memory_in_cluster()
        plgpu.barrier_wait(self.all_sent.at[barrier])
        plgpu.copy_gmem_to_smem(source, buffer, self.got_message)
        plgpu.barrier_wait(self.got_message)

    def _store(self, i: Array, results: Sequence[Planes]) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # Wait until the buffers can be reused.
        for buffer, target, planes in zip(self.output_buffers, self.targets, results, strict=True):
            for k, plane in enumerate(planes):
                _write(buffer.at[self.me, k], plane)
            plgpu.commit_smem()
            for k in range(len(planes)):
                plgpu.copy_smem_to_gmem(buffer.at[self.me, k], self._tile(target, i, k))

    def _prefetch(self, i: Index) -> None:
        slot, barrier = _slot(i, AHEAD), self._inputs_barrier(i)
        for source, ring in zip(self.sources, self.input_buffers, strict=True):
            for k in range(ring.shape[2]):
                plgpu.copy_gmem_to_smem(
                    self._tile(source, i, k), ring.at[self.me, slot, k], barrier
                )

    def _inputs(self, i: Index) -> Sequence[Planes]:
        plgpu.barrier_wait(self._inputs_barrier(i))
        tiles = (ring.at[self.me, _slot(i, AHEAD)] for ring in self.input_buffers)
        return [[_read(planes.at[k]) for k in range(planes.shape[0])] for planes in tiles]

    def _inputs_barrier(self, i: Index) -> Ref:
        return self.got_inputs.at[self.me * AHEAD + _slot(i, AHEAD)]

    def _flags(self, i: Index) -> Array:
        flags = self.cut.at[self._time_of(i), self.rows]
        return _load(flags, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)

    def _tile(self, stream: Ref, i: Index, plane: int) -> Ref:
        return stream.at[self._time_of(i), self.rows, self._units(plane)]

    def _units(self, plane: int) -> pl.Slice | slice:
        number = lax.axis_index("worker") >> int(self.paired)
        return pl.ds(plane * self.weights.shape[1] + number * UNITS, UNITS)

    def _time_of(self, i: Index) -> Index:
        """Iterations past the end read the last step again, which avoids a branch in the loop."""
        i = min(i, self.time - 1) if isinstance(i, int) else jnp.minimum(i, self.time - 1)
        return self.time - 1 - i if self.reverse else i


def _order_global_memory_in_cluster() -> None:
    """Makes every block's finished stores visible to every other block's later copies.

    Mosaic's cluster barrier, which its race detector follows, releases and acquires only at block
    scope. In PTX's memory model that orders nothing between blocks, so this fence is needed too.
    """

    @plgpu.inline_mgpu()
    def fence(context: object) -> None:
        llvm.inline_asm(None, [], _CLUSTER_FENCE, "~{memory}", has_side_effects=True)

    fence()


def _slot(i: Index, slots: int) -> Index:
    return i % slots if isinstance(i, int) else lax.rem(i, jnp.int32(slots))


def _read(tile: Ref) -> Array:
    value = _load(tile.T, layout=plgpu.Layout.WGMMA, optimized=False)
    return value.astype(jnp.float32)


def _write(tile: Ref, value: Array) -> None:
    tile.T[...] = plgpu.layout_cast(value.astype(tile.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
