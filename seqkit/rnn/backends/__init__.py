"""The ways to run ``dynamic_rnn``. The scan defines the result."""

from typing import Literal, get_args

from seqkit.kernels.choice import Backends

# "auto" tries the others in this order.
Kernel = Literal["auto", "native", "fused", "associative", "scan"]
KERNELS: tuple[str, ...] = get_args(Kernel)
BACKENDS = Backends("dynamic_rnn", __name__, KERNELS[1:])
