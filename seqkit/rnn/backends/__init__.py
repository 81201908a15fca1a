"""The back ends of ``dynamic_rnn``. ``scan`` is the definition, which the others must match."""

from typing import Literal, get_args

from seqkit.kernels.choice import Backends

# "auto" tries the back ends in this order.
Kernel = Literal["auto", "native", "fused", "associative", "scan"]
KERNELS: tuple[str, ...] = get_args(Kernel)
BACKENDS = Backends("dynamic_rnn", __name__, KERNELS[1:])
