"""Launches the one kernel: a whole time loop, with its weights in shared memory.

Rows are independent, so each tile of ``ROWS`` rows runs on its own. Within a tile, a *worker* (one
warpgroup) owns ``UNITS`` hidden units. In each step it multiplies its slice of the weights by the
*message* that the workers sent in the step before, does the pointwise work, and sends its part of
the next message. Forward, the message is ``h``. Backward, it is the gradient of the gates.

How the workers talk depends on how many blocks it takes to hold the weights:

    Hidden size    Workers                                  The message goes through
    64, 128        1 or 2, in one block                     shared memory
    256            4, in a cluster of blocks                global memory
    512            16: pairs, each with half of a slice     the same, and so do the half products
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from seqkit.rnn.backends.fused.steps import ROWS, UNITS, Step
from seqkit.rnn.backends.fused.worker import AHEAD, Ref, Worker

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
        cut: bool ``[time, rows]``: where nothing may come through from the step before.
        inputs: Streams ``[time, rows, planes * hidden]``, with ``rows`` a multiple of ``ROWS``.
        outputs: Likewise. The first ``width`` columns of the first are the message.
        reverse: Starts at the end.
    """
    products, hidden, width = weights.shape
    clustered = weights.size * weights.dtype.itemsize > _BLOCK_WEIGHTS
    paired = products * UNITS * width * weights.dtype.itemsize > _BLOCK_WEIGHTS
    workers, width = hidden // UNITS * (1 + paired), width // (1 + paired)
    local, grid = 1 if clustered else workers, cut.shape[1] // ROWS
    halves = jax.ShapeDtypeStruct((grid, workers, products, ROWS, UNITS), jnp.float32)

    def tiles(stream: Array | jax.ShapeDtypeStruct, *slots: int) -> Ref:
        return _shared((local, *slots, stream.shape[-1] // hidden, ROWS, UNITS), stream.dtype)

    planes = sum(stream.shape[-1] // hidden for stream in inputs)
    scratch = {
        "held": _shared((local, products, UNITS, width), weights.dtype),
        "messages": _shared((2, ROWS, width), weights.dtype),
        "arriving": [tiles(stream, AHEAD) for stream in inputs],
        "leaving": [tiles(stream) for stream in outputs],
        "swapped": _shared((2, *halves.shape[2:]), halves.dtype) if paired else None,
        "got_weights": plgpu.Barrier(num_arrivals=products, num_barriers=local),
        "got_inputs": plgpu.Barrier(num_arrivals=planes, num_barriers=local * AHEAD),
        "got_message": plgpu.Barrier(),
        "all_sent": plgpu.ClusterBarrier(collective_axes=("worker",), num_barriers=3)
        if clustered
        else plgpu.Barrier(num_arrivals=workers, num_barriers=2),
    }

    def recurrence(weights: Ref, cut: Ref, *streams: Ref, **scratch: Ref) -> None:
        *refs, halves = streams if paired else (*streams, None)
        sources, targets = refs[: len(inputs)], refs[len(inputs) :]
        Worker(
            step, reverse, clustered, paired, weights, cut, sources, targets, halves, **scratch
        ).run()

    mesh: dict[str, Any] = {"num_threads": workers, "thread_name": "worker"}
    if clustered:
        mesh = {"cluster": (workers,), "cluster_names": ("worker",)}
    kernel = plgpu.kernel(
        recurrence,
        out_type=[*outputs, halves] if paired else list(outputs),
        scratch_types=scratch,
        grid=(grid,),
        grid_names=("tile",),
        compiler_params=plgpu.CompilerParams(approx_math=True),
        **mesh,
    )
    return list(kernel(weights, cut.astype(jnp.int32), *inputs))[: len(outputs)]


def _shared(shape: tuple[int, ...], dtype: np.dtype) -> Ref:
    """Shared memory in 128-byte swizzled tiles, which the tensor cores and the copy engine suit."""
    transforms = plgpu.TilingTransform((8, 128 // dtype.itemsize)), plgpu.SwizzleTransform(128)
    return plgpu.SMEM(shape, dtype, transforms=transforms)
