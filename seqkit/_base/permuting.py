"""A gather in which no entry is read twice, so that its gradient is a gather, not a scatter."""

import jax.numpy as jnp
from jax import Array

from seqkit._base.arrays import varying_as
from seqkit._base.primitive import Leaves, Primitive


def permute(array: Array, sources: Array, targets: Array) -> Array:
    """``array[sources]``, and zeros where that is negative.

    Args:
        array: ``[*targets.shape, features]``. ``sources`` indexes its flattened leading axes.
        sources: Where each entry of the result comes from.
        targets: The inverse: where each entry of ``array`` goes, or a negative number.
    """
    arguments, rules = varying_as((array, sources, targets), (array, sources, targets)), _Permute()
    return rules.bind_like(rules.value, *arguments)


class _Permute(Primitive):
    def value(self, *arguments: Array) -> Array:
        array, sources, targets = arguments
        # A CPU fuses this row of zeros into the gather, where a mask would be another pass.
        rows = jnp.pad(array.reshape(targets.size, array.shape[-1]), ((0, 1), (0, 0)))
        return rows.at[jnp.where(sources < 0, targets.size, sources)].get(mode="clip")

    def jvp(self, leaves: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        return [permute(*leaves)], [permute(tangents[0], *leaves[1:])]

    def transpose(self, cotangents: Leaves, leaves: Leaves) -> Leaves:
        (d,), (_, sources, targets) = cotangents, leaves
        return [None if d is None else permute(d, targets, sources), None, None]
