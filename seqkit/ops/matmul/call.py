"""What a back end of ``matmul`` is given."""

import dataclasses
import math
from typing import NamedTuple, TypeAlias

import jax
from jax import Array
from jax.typing import DTypeLike

from seqkit._base.mapping import mapped_slots
from seqkit.ops.matmul.quantized import Quantized

Stored: TypeAlias = Array | Quantized
"""A matrix that a back end reads directly. The entry point deals with the other weight types."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Options:
    """Whether the weights are ``[outputs, inputs]``, and the dtype of the result."""

    transposed: bool
    dtype: DTypeLike


class Call(NamedTuple):
    """``weights`` is one matrix, or a tuple of matrices that share ``x``. So is the result."""

    x: Array
    weights: Stored | tuple[Stored, ...]
    options: Options

    @property
    def matrices(self) -> tuple[Stored, ...]:
        return self.weights if isinstance(self.weights, tuple) else (self.weights,)

    @property
    def rows(self) -> int:
        """How many vectors are multiplied, counting ``over_slots`` but not a user's ``vmap``."""
        return math.prod(self.x.shape[:-1]) * mapped_slots()
