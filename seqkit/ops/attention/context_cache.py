"""The state of cross-attention, which the decoders recognise so that beams can share it."""

from typing import NamedTuple

from jax import Array


class ContextCache(NamedTuple):
    """The state of a ``CrossAttention`` layer: the projected context, which no step changes.

    A beam search keeps one for each example, which all of its beams read.

    Attributes:
        keys: ``[..., key_heads, capacity, head_size]``, and zeros where unused. A capacity of 0
            means that there has been no context yet.
        values: The same shape, and zeros where unused.
        length: int32 ``[...]``, how many steps the context has.
    """

    keys: Array
    values: Array
    length: Array
