"""Checks on a batch that work inside ``jit``."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import checkify

from seqkit._base.arrays import align, as_index, invalid_marker, is_floating
from seqkit.ragged import Ragged, layout, require_ragged
from seqkit.ragged.sharding import on_every_device

_MARKED = "A constructor under jit marks invalid lengths, masks, ids or offsets this way."
_CONTIGUOUS = "Keep it contiguous in one row, and put batches together with sk.join."


@on_every_device
def check(x: Ragged, *, num_classes: int | None = None) -> None:
    """Reports the first fault in a batch, even a traced one.

    It finds segment ids that are out of range, unused or not contiguous, steps that hold NaN,
    and the markers of invalid input that a constructor leaves under ``jit``. Inside ``jit``, wrap
    the function in ``checkify.checkify``. Outside, it raises a ``ValueError`` at once.

    Args:
        x: The batch.
        num_classes: If given, integer values are token ids or labels, and must lie below it.

    Examples:
        >>> from jax.experimental import checkify
        >>> checked = jax.jit(checkify.checkify(lambda x: sk.check(x, num_classes=5)))
        >>> error, _ = checked(sk.pack([[1, 2], [3, 9]]))
        >>> print(error.get())  # doctest: +ELLIPSIS
        Sequence 1 holds an id outside 0 to 4 at step 1. ...
    """
    require_ragged("x", x)
    ids, size = jnp.asarray(x.segment_ids), x.num_segments
    faulty = (ids >= layout.FAULT) & (ids < layout.FAULT + size)
    _never(faulty, f"Sequence {{}} has a marked id. {_MARKED}", ids - layout.FAULT)
    _never(
        (ids < -1) | (ids >= size),
        f"segment_ids holds {{}}. Use -1 for padding, and ids below {size}.",
        ids,
    )
    runs, each = layout.runs(ids, size), jnp.arange(size)
    _never(runs > 1, f"Sequence {{}} is in several places. {_CONTIGUOUS}", each)
    _never((runs > 0) & ~x.segment_mask, "Sequence {} has steps. Set its segment_mask.", each)
    for leaf in jax.tree.leaves(x.values):
        for bad, what, remedy in _faults(leaf, num_classes):
            at_step = (bad & align(x.mask, bad)).any(axis=tuple(range(2, bad.ndim)))
            _never(at_step, f"Sequence {{}} holds {what} at step {{}}. {remedy}", ids, x.positions)


def _faults(leaf: Array, num_classes: int | None) -> list[tuple[Array, str, str]]:
    faults = []
    if is_floating(leaf):
        faults.append((jnp.isnan(leaf), "NaN", f"Check the data, and any lookup. {_MARKED}"))
    if jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.dtype.itemsize >= 4:
        mark = invalid_marker(leaf.dtype)
        faults.append((leaf == mark, str(mark), _MARKED))
    if jnp.issubdtype(leaf.dtype, jnp.integer) and num_classes is not None:
        what = f"an id outside 0 to {num_classes - 1}"
        faults.append((as_index(leaf, num_classes)[1], what, "Check the vocabulary's size."))
    return faults


def _never(bad: Array, message: str, *details: Array) -> None:
    """Fails if any entry of ``bad`` is true. The message gets the details at the first one."""
    if bad.size:
        first = jnp.argmax(bad)
        checkify.check(~bad.any(), message, *(detail.ravel()[first] for detail in details))
