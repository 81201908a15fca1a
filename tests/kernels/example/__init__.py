"""An operation that seqkit does not have, with a kernel: the smallest model for a new one.

It multiplies every step by a gain. ``xla.py`` defines it. ``native/``, with ``kernel.cc`` as a
folder of the project's own ``native/``, is all that the kernel adds.
"""

from typing import NamedTuple

import jax
from jax import Array

from seqkit.kernels.choice import Backends
from seqkit.ragged import Ragged

BACKENDS = Backends("example", __name__)


class Call(NamedTuple):
    gain: Array
    x: Ragged
    asked: "Asked"


@jax.tree_util.register_static
class Asked(str):
    """The ``kernel`` argument."""
