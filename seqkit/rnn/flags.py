"""What every recurrence takes besides its inputs: flags between episodes, and states."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks
from seqkit._base.arrays import PyTree, flatten, is_concrete
from seqkit.ragged import Ragged, flags_like

Flags: TypeAlias = Ragged | ArrayLike | None


def read_flags(
    x: Ragged, reverse: bool, reset: Flags, done: Flags
) -> tuple[Array | None, Array | None, list[Ragged]]:
    """``reset`` and ``done`` as booleans laid out like ``x``, and the sources for ``marked``."""
    if not is_concrete(reverse):
        raise TypeError("reverse is traced, but it shapes the loop. Pass True or False.")
    if reset is not None and done is not None:
        raise ValueError(
            "Both reset and done were given, but they mark the same boundaries, one step apart. "
            "Pass reset to flag first steps, or done to flag last steps."
        )
    if reset is not None:
        flags = flags_like("reset", reset, x)
        return flags.values, None, [x, flags]
    if done is not None:
        flags = flags_like("done", done, x)
        return None, flags.values, [x, flags]
    return None, None, [x]


def for_each_sequence(name: str, state: PyTree, like: PyTree) -> PyTree:
    """A state typed as ``like``. A scalar stands for the same number throughout, or in its leaf."""
    state, structure = checks.arrays(name, state), flatten(like)[1]
    if getattr(state, "ndim", None) == 0:
        state = structure.unflatten([state] * structure.num_leaves)
    if flatten(state)[1] != structure:
        raise TypeError(
            f"{name} is a {type(state).__name__}. Pass a scalar, or a state like {structure}."
        )

    def conformed(path: jax.tree_util.KeyPath, leaf: Array, twin: Array) -> Array:
        own = name + jax.tree_util.keystr(path)
        if leaf.ndim:
            checks.shape(own, leaf, twin.shape, "a scalar, or [num_segments, ...]")
        if leaf.dtype != twin.dtype:
            checks.castable(own, leaf, twin.dtype)
        return jnp.broadcast_to(jnp.asarray(leaf, twin.dtype), twin.shape)

    return jax.tree.map_with_path(conformed, state, like)
