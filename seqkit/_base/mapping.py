"""Maps a function of one step over all the slots of a batch."""

import contextvars
import math
from collections.abc import Callable

import jax

from seqkit._base.arrays import PyTree

_mapped_slots = contextvars.ContextVar("mapped_slots", default=1)


def over_slots(
    function: Callable[..., PyTree], *arguments: PyTree, shape: tuple[int, ...] | None = None
) -> PyTree:
    """``vmap`` over the leading axes of the arguments, which by default are ``[rows, time]``.

    Padding is mapped too, so it must hold values on which the function is safe. For a function
    that may not be, use ``stand_ins.map_where``.

    The leading axes are merged into one. With nested ``vmap`` calls, XLA would transpose the
    cotangent of every matmul, which is slow on a CPU.

    Args:
        function: Takes one slot of each argument.
        *arguments: Pytrees whose leaves all begin with the same axes.
        shape: The sizes of those axes. By default, the first two of the first leaf.
    """
    leading = jax.tree.leaves(arguments)[0].shape[:2] if shape is None else shape
    count = math.prod(leading)
    slots = jax.tree.map(lambda a: a.reshape(count, *a.shape[len(leading) :]), arguments)
    token = _mapped_slots.set(count * _mapped_slots.get())
    try:
        results = jax.vmap(function, axis_size=count)(*slots)
    finally:
        _mapped_slots.reset(token)
    return jax.tree.map(lambda a: a.reshape((*leading, *a.shape[1:])), results)


def mapped_slots() -> int:
    """How many slots the function now being traced is mapped over, or 1 outside ``over_slots``.

    ``vmap`` hides the mapped axis, but an operation needs its true size to choose a back end.
    """
    return _mapped_slots.get()
