"""Mamba's selective scan, in which each entry of the state decays at its own rate."""

from jax import Array

from seqkit.kernels.choice import Backends
from seqkit.ragged import Ragged
from seqkit.rnn.selective_scan.call import Call, Selection
from seqkit.rnn.selective_scan.xla import selective_scan_step

__all__ = ["Selection", "selective_scan", "selective_scan_step"]

BACKENDS = Backends("selective_scan", __name__, ("native", "accelerator", "xla"))


def selective_scan(
    x: Ragged, rates: Array, initial: Array | None, reset: Array | None, done: Array | None
) -> tuple[Array, Array]:
    """Runs ``selective_scan_step`` along every sequence, for a layer that has checked its inputs.

    Args:
        x: A batch whose values are a ``Selection``, in float32 or wider.
        rates: ``[state_size, channels]``, the paper's ``-A``.
        initial: ``[num_segments, state_size, channels]``, or None for zeros.
        reset: ``[rows, time]``, where the state becomes zero before the step, or None.
        done: ``[rows, time]``, where the state becomes zero after the step, or None.

    Returns:
        The final states, and the outputs ``[rows, time, channels]``, which are zero at padding.
    """
    return BACKENDS.run("auto", Call(x, rates, initial, reset, done))
