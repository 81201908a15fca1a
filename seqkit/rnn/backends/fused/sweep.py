"""Launches the persistent kernel: a whole time loop, with its weights in shared memory.

Rows are independent, so each tile of ``ROWS`` rows runs separately. Within a tile, a *worker* (one
warpgroup) is responsible for ``UNITS`` hidden units. In each step it multiplies its slice of the
weights by the *message* that the workers sent in the previous step, does the elementwise work, and
sends its part of the next message. The message is ``h`` in the forward pass, and the gates'
gradient in the backward pass.

How the workers communicate depends on how many thread blocks it takes to hold the weights:

    Hidden size    Workers                                  The message goes through
    64, 128        1 or 2, in one block                     shared memory
    256            4, in a cluster of blocks                global memory
    512            16: pairs, each with half of a slice     global memory, as do the partial sums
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

_BLOCK_WEIGHTS = 128 * 1024  # The most bytes of weights that fit in a block with its buffers.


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
        step: The elementwise work.
        weights: ``[products, hidden, width]``. Product ``k`` is ``message @ weights[k].T``.
        cut: bool ``[time, rows]``: where nothing may be carried over from the previous step.
        inputs: Arrays ``[time, rows, planes * hidden]``, with ``rows`` a multiple of ``ROWS``.
        outputs: Shaped like the inputs. The message is the first ``width`` columns of the first.
        reverse: Whether to start at the last step.
    """
    products, hidden, width = weights.shape
    clustered = weights.size * weights.dtype.itemsize > _BLOCK_WEIGHTS
    paired = products * UNITS * width * weights.dtype.itemsize > _BLOCK_WEIGHTS
    workers, width = hidden // UNITS * (1 + paired), width // (1 + paired)
    local, grid = 1 if clustered else workers, cut.shape[1] // ROWS
    partial_sums = jax.ShapeDtypeStruct((grid, workers, products, ROWS, UNITS), jnp.float32)

    def tiles(stream: Array | jax.ShapeDtypeStruct, *slots: int) -> Ref:
        return _shared((local, *slots, stream.shape[-1] // hidden, ROWS, UNITS), stream.dtype)

    planes = sum(stream.shape[-1] // hidden for stream in inputs)
    scratch = {
        "smem_weights": _shared((local, products, UNITS, width), weights.dtype),
        "messages": _shared((2, ROWS, width), weights.dtype),
        "input_buffers": [tiles(stream, AHEAD) for stream in inputs],
        "output_buffers": [tiles(stream) for stream in outputs],
        "partial_sum_buffers": _shared((2, *partial_sums.shape[2:]), partial_sums.dtype)
        if paired
        else None,
        "got_weights": plgpu.Barrier(num_arrivals=products, num_barriers=local),
        "got_inputs": plgpu.Barrier(num_arrivals=planes, num_barriers=local * AHEAD),
        "got_message": plgpu.Barrier(),
        "all_sent": plgpu.ClusterBarrier(collective_axes=("worker",), num_barriers=3)
        if clustered
        else plgpu.Barrier(num_arrivals=workers, num_barriers=2),
    }

    def recurrence(weights: Ref, cut: Ref, *streams: Ref, **scratch: Ref) -> None:
        *refs, partial_sums = streams if paired else (*streams, None)
        sources, targets = refs[: len(inputs)], refs[len(inputs) :]
        Worker(
            step,
            reverse,
            clustered,
            paired,
            weights,
            cut,
            sources,
            targets,
            partial_sums,
            **scratch,
        ).run()

    mesh: dict[str, Any] = {"num_threads": workers, "thread_name": "worker"}
    if clustered:
        mesh = {"cluster": (workers,), "cluster_names": ("worker",)}
    kernel = plgpu.kernel(
        recurrence,
        out_type=[*outputs, partial_sums] if paired else list(outputs),
        scratch_types=scratch,
        grid=(grid,),
        grid_names=("tile",),
        compiler_params=plgpu.CompilerParams(approx_math=True),
        **mesh,
    )
    return list(kernel(weights, cut.astype(jnp.int32), *inputs))[: len(outputs)]


def _shared(shape: tuple[int, ...], dtype: np.dtype) -> Ref:
    """Shared memory in 128-byte swizzled tiles, as the tensor cores and the copy engine need."""
    transforms = plgpu.TilingTransform((8, 128 // dtype.itemsize)), plgpu.SwizzleTransform(128)
    return plgpu.SMEM(shape, dtype, transforms=transforms)
