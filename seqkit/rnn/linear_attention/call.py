"""What a back end of ``linear_attention`` is given."""

import dataclasses
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array

from seqkit.ragged import Ragged

Result: TypeAlias = tuple[Array, Array]
"""The final states, and the values of the outputs before they are scaled."""


class Steps(NamedTuple):
    """Each is ``[rows, time, heads, features]``, with one feature for a scalar per head."""

    queries: Array
    keys: Array
    values: Array
    log_decay: Array | None
    beta: Array | None
    cut: Array | None = None
    """``[rows, time]``, where the state becomes ``reset_to`` before the step."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Options:
    kernel: str
    reverse: bool
    dtype: np.dtype
    """The dtype to which the factors of a matrix product may be rounded."""


class Call(NamedTuple):
    """A batch of ``Steps``, in float32 or wider. A state that is None stands for zeros."""

    x: Ragged
    initial: Array | None
    reset_to: Array | None
    options: Options
