"""What a back end of ``causal_conv`` is given. It returns the values of the outputs."""

from typing import NamedTuple

from jax import Array

from seqkit.ragged import Ragged


class Call(NamedTuple):
    """A checked call. Its floating-point arrays are all float32 or wider.

    Attributes:
        x: The inputs, ``[rows, time, channels]``.
        kernel: ``[window, channels]``.
        silu_bias: ``[channels]`` or None. With a bias, the outputs are ``silu(y + silu_bias)``.
        initial: The steps before each sequence, ``[num_segments, window - 1, channels]``, or None.
        reach: ``[rows, time]``, how many earlier steps each step may see, counting those in
            ``initial``.
    """

    x: Ragged
    kernel: Array
    silu_bias: Array | None
    initial: Array | None
    reach: Array
