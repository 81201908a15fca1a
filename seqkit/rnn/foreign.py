"""Cells that are Flax modules, recognised without importing Flax."""

import functools
from typing import Any

from seqkit._base.arrays import PyTree, zeros
from seqkit.ragged import Ragged


def unwrapped(cell: Any) -> Any:
    """The seqkit cell inside an adapter, so that it takes the fast path. Otherwise ``cell``."""
    return cell.__seqkit_cell__() if hasattr(type(cell), "__seqkit_cell__") else cell


def as_function(cell: Any, x: Ragged, initial: PyTree) -> Any:
    """A linen module as a pure function, which is what JAX's loops need. Otherwise ``cell``."""
    if isinstance(cell, type):
        return cell
    if initial is None and hasattr(cell, "initialize_carry"):
        raise ValueError(
            f"initial_state is None, but Flax's {type(cell).__name__} needs one. Pass what its "
            f"initialize_carry gives for the shape ({x.num_segments}, inputs), or convert it with "
            "sk.interop.from_flax, which also runs faster."
        )
    if not hasattr(cell, "unbind") or initial is None:
        return cell
    if cell.scope is None:
        raise TypeError("cell is from linen, so it holds no weights. Pass cell.bind(variables).")
    if cell.is_initializing():
        cell(zeros((), initial, 1), zeros((), x.values, 2))
    module, variables = cell.unbind()
    return functools.partial(module.apply, variables)
