"""The Levenshtein distance between sequences."""

import jax.numpy as jnp
from jax import Array, lax

from seqkit._base import checks, compiling, loops
from seqkit._base.arrays import common_dtype, is_marked_invalid, mark_invalid, take, varying_as
from seqkit.ops.pooling import pool
from seqkit.ragged import Ragged, layout, mark_broken, require_same_ids
from seqkit.ragged.sharding import by_rows


@by_rows()
def edit_distance(a: Ragged, b: Ragged) -> Array:
    """The fewest insertions, deletions and substitutions that turn each sequence into the other's.

    Divide its sum by that of the true lengths for an error rate. The work is the width of ``a``
    times the slots of ``b``.

    Args:
        a: Integers ``[rows, time]``.
        b: Integers with the same ids. The lengths and the layout may differ from those of ``a``.

    Returns:
        int32 ``[num_segments]``.

    Examples:
        >>> sk.edit_distance(sk.pack([list(b"kitten"), []]), sk.pack([list(b"sitting"), [1]]))
        Array([3, 1], dtype=int32)
    """
    require_same_ids("a", a, "b", b)
    values = [checks.integers(f"{name}.values", x.values) for name, x in (("a", a), ("b", b))]
    for name, x, array in zip("ab", (a, b), values, strict=True):
        checks.shape(f"{name}.values", array, x.segment_ids.shape, "[rows, time]")
    return mark_broken(_distance(a.with_values(values[0]), b.with_values(values[1])), a, b)


@compiling.jit
def _distance(a: Ragged, b: Ragged) -> Array:
    """Fills in the dynamic programming table one row at a time, each row laid out like ``b``."""
    dtype, segments = common_dtype(a.values, b.values), a.num_segments
    lengths = layout.lengths(a.segment_ids, segments)
    first, a_lengths = take((layout.bounds(a.segment_ids, segments)[0], lengths), b.segment_ids)
    column, is_first = b.positions + 1, b.positions == 0

    def segmented_min(
        earlier: tuple[Array, Array], later: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        return earlier[0] | later[0], jnp.where(
            later[0], later[1], jnp.minimum(earlier[1], later[1])
        )

    def step(t: Array, above: Array) -> Array:
        differs = take(a.values.ravel(), first + t).astype(dtype) != b.values.astype(dtype)
        diagonal = jnp.where(is_first, t, jnp.roll(above, 1, axis=1))
        row = jnp.minimum(above + 1, diagonal + differs.astype(jnp.int32))
        # Each entry may also come from any earlier one in its row, by insertions.
        row = loops.associative_scan(segmented_min, (is_first.T, (row - column).T))[1].T + column
        return jnp.where(t < a_lengths, row, above)

    table = lax.fori_loop(jnp.int32(0), lengths.max(initial=0), step, varying_as(column, (a, b)))
    last = layout.bounds(b.segment_ids, segments)[1]
    faulty = [pool(x.with_values(is_marked_invalid(x.values)), "max") for x in (a, b)]
    return mark_invalid(
        faulty[0] | faulty[1], jnp.where(last < 0, lengths, take(table.ravel(), last))
    )
