"""The flags between episodes, which every recurrence takes."""

from typing import TypeAlias

from jax import Array
from jax.typing import ArrayLike

from seqkit._base.arrays import is_concrete
from seqkit.ragged import Ragged, flags_like

Flags: TypeAlias = Ragged | ArrayLike | None


def read_flags(
    x: Ragged, reverse: bool, reset: Flags, done: Flags
) -> tuple[Array | None, Array | None, list[Ragged]]:
    """``reset`` and ``done`` as booleans laid out like ``x``, and the batches that they rest on."""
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
