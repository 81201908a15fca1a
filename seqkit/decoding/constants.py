"""Keeps the parts of a state that no step changes out of a search's loop.

Those are the keys and values of cross-attention. Outside the loop's carry they are never tiled for
the beams, reordered with them, or saved when a sequence ends.
"""

from typing import NamedTuple, TypeAlias

import jax

from seqkit._base.arrays import PyTree
from seqkit.ops.attention.context_cache import ContextCache

Constants: TypeAlias = tuple[ContextCache, ...]


class _Gap(NamedTuple):
    """Stands where a constant was. It is a pytree with no leaves."""


def split(state: PyTree) -> tuple[PyTree, Constants]:
    """The state without its constant parts, and those parts."""
    nodes, structure = jax.tree.flatten(state, _is_constant)
    changing = (_Gap() if _is_constant(node) else node for node in nodes)
    return jax.tree.unflatten(structure, changing), tuple(filter(_is_constant, nodes))


def join(changing: PyTree, constants: Constants) -> PyTree:
    """The inverse of ``split``."""
    given = iter(constants)
    return jax.tree.map(lambda n: next(given) if _is_gap(n) else n, changing, is_leaf=_is_gap)


def _is_constant(node: object) -> bool:
    return isinstance(node, ContextCache)


def _is_gap(node: object) -> bool:
    return isinstance(node, _Gap)
