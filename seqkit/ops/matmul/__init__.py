"""Steps times weights, as every layer, cell and head needs for one token or a short chunk."""

from jax import Array
from jax.typing import DTypeLike

from seqkit.kernels.choice import Backends
from seqkit.ops.matmul.call import Call, Options

BACKENDS = Backends("matmul", __name__)


def matmul(
    x: Array, weights: Array, *, transposed: bool = False, dtype: DTypeLike | None = None
) -> Array:
    """``x @ weights``, or with ``weights.T``, multiplied in ``x``'s dtype, as a ``dtype``."""
    options = Options(transposed, x.dtype if dtype is None else dtype)
    return BACKENDS.run("auto", Call(x, weights, options))
