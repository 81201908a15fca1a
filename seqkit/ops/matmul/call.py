"""What a back end of the product is given."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax import Array
from jax.typing import DTypeLike

_copies = contextvars.ContextVar("copies", default=1)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Options:
    transposed: bool
    dtype: DTypeLike


class Call(NamedTuple):
    x: Array
    weights: Array
    options: Options

    @property
    def rows(self) -> int:
        """As many as are known of while it is traced."""
        return math.prod(self.x.shape[:-1]) * _copies.get()


@contextlib.contextmanager
def mapped_over(copies: int) -> Iterator[None]:
    """Tells the products inside that ``vmap`` will give them so many times their rows."""
    token = _copies.set(copies * _copies.get())
    try:
        yield
    finally:
        _copies.reset(token)
