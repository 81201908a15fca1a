"""What a back end of ``causal_conv`` is given. It returns the values of the outputs."""

from typing import NamedTuple

from jax import Array

from seqkit.ragged import Ragged


class Call(NamedTuple):
    """All are in float32 or wider.

    Attributes:
        silu_bias: With one, the outputs are ``silu(y + silu_bias)``.
        reach: ``[rows, time]``, how far back each step may look, into ``initial`` too.
    """

    x: Ragged
    kernel: Array
    silu_bias: Array | None
    initial: Array | None
    reach: Array
