"""What a back end of ``matmul`` is given."""

import dataclasses
import math
from typing import NamedTuple

import jax
from jax import Array
from jax.typing import DTypeLike

from seqkit._base.mapping import mapped_slots


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Options:
    """Whether the weights are ``[outputs, inputs]``, and the dtype of the result."""

    transposed: bool
    dtype: DTypeLike


class Call(NamedTuple):
    x: Array
    weights: Array
    options: Options

    @property
    def rows(self) -> int:
        """How many vectors are multiplied, counting ``over_slots`` but not a user's ``vmap``."""
        return math.prod(self.x.shape[:-1]) * mapped_slots()
