"""A block-sparse sum over pairs of blocks, whose time is proportional to the number of pairs.

That number depends on the data, so the loop is a ``while_loop``, which JAX cannot transpose. But
the JVP of such a sum, and the transpose of that JVP, are again sums over the same pairs. So the sum
is defined as a primitive. It supports every transform, and saves only its arguments for the
backward pass.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching

from seqkit._base.arrays import take, varying_as
from seqkit._base.primitive import Axes, Leaves, Primitive, jvp, merge, pick
from seqkit.ragged.blocks import owners

LEFT, RIGHT = 0, 1


class Pairs(NamedTuple):
    """Left block ``i`` is paired with ``counts[i]`` right blocks, starting at ``first[i]``."""

    first: Array
    counts: Array


@dataclasses.dataclass(frozen=True)
class PairSum:
    """Applies a function to each pair, and adds each of its results to one of the two blocks.

    Attributes:
        function: Takes each table's entries for ``group`` pairs, and returns a list of results.
        reads: For each table, ``[blocks, ...]``, whether the LEFT or the RIGHT block indexes it.
        writes: For each result, whether it is added to the LEFT or the RIGHT block.
        sizes: How many left and right blocks there are.
        group: How many pairs one iteration handles.
        depth: How many axes ``vmap`` has put in front of every array.
    """

    function: Callable[..., Sequence[Array]]
    reads: Sequence[int]
    writes: Sequence[int]
    sizes: tuple[int, int]
    group: int
    depth: int = 0

    def __call__(self, pairs: Pairs, *tables: Array) -> Leaves:
        rules = _Rules(self)
        return rules.bind_like(rules.value, *varying_as((pairs, *tables), (pairs, tables)))

    def loop(self, pairs: Pairs, *tables: Array, maximum: bool = False) -> list[Array]:
        """Runs the loop directly, with no gradient. ``maximum`` reduces by max instead of sum."""
        ends = jnp.cumsum(pairs.counts, dtype=jnp.int32)

        def results(iteration: Array) -> tuple[Sequence[Array], list[Array]]:
            numbers = iteration * self.group + jnp.arange(self.group, dtype=jnp.int32)
            left = owners(ends, numbers)
            right = jnp.where(left < 0, -1, numbers + take(pairs.first - ends + pairs.counts, left))
            entries = map(take, tables, [(left, right)[side] for side in self.reads])
            return self.function(*entries), [(left, right)[side] for side in self.writes]

        def written(total: Array, result: Array, index: Array) -> Array:
            write = total.at[index].max if maximum else total.at[index].add
            return write(result, mode="drop", wrap_negative_indices=False)

        like = jax.eval_shape(lambda: results(jnp.int32(0))[0])
        totals = [
            jnp.full((self.sizes[side], *a.shape[1:]), -jnp.inf if maximum else 0, a.dtype)
            for a, side in zip(like, self.writes, strict=True)
        ]
        return lax.fori_loop(
            jnp.zeros_like(ends[-1]),
            (ends[-1] + self.group - 1) // self.group,
            lambda iteration, totals: list(map(written, totals, *results(iteration))),
            varying_as(totals, (pairs, tables)),
        )


class _Rules(Primitive):
    def __init__(self, total: PairSum) -> None:
        self.total = total

    def value(self, *arguments: Pairs | Array) -> Leaves:
        loop: Callable[..., Leaves] = self.total.loop
        for _ in range(self.total.depth):
            loop = jax.vmap(loop)
        return loop(*arguments)

    def batch(self, size: int, leaves: Leaves, axes: Axes) -> Leaves:
        in_front = map(functools.partial(batching.bdim_at_front, size=size), leaves, axes)
        deeper = dataclasses.replace(self.total, depth=self.total.depth + 1)
        return deeper(*self.arguments.unflatten(in_front))

    def jvp(self, leaves: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
        total, (pairs, *tables) = self.total, self.arguments.unflatten(leaves)
        tangents, count = tangents[len(pairs) :], len(tables)
        moving = [tangent is not None for tangent in tangents]

        def linear(*entries: Array) -> Leaves:
            return jvp(total.function, entries[:count], merge(moving, entries[count:]))[1]

        reads = [*total.reads, *pick(moving, total.reads)]
        derivative = dataclasses.replace(total, function=linear, reads=reads)
        return total(pairs, *tables), derivative(pairs, *tables, *pick(moving, tangents))

    def transpose(self, cotangents: Leaves, leaves: Leaves) -> Leaves:
        total, (pairs, *tables) = self.total, self.arguments.unflatten(leaves)
        linear = list(map(ad.is_undefined_primal, tables))
        known, used = [not is_linear for is_linear in linear], [d is not None for d in cotangents]
        if not any(used):
            return [None] * len(leaves)
        types = [table.aval for table in pick(linear, tables)]

        def transposed(*entries: Array) -> Leaves:
            fixed = merge(known, entries[: sum(known)])
            zeros = [jnp.zeros((total.group, *a.shape[total.depth + 1 :]), a.dtype) for a in types]
            _, pull_back = jax.vjp(
                lambda *unknown: pick(used, total.function(*merge(linear, unknown, fixed))),
                *varying_as(zeros, entries),
            )
            return pull_back(list(entries[sum(known) :]))

        reads = [*pick(known, total.reads), *pick(used, total.writes)]
        back = dataclasses.replace(
            total, function=transposed, reads=reads, writes=pick(linear, total.reads)
        )
        return [None] * len(pairs) + merge(
            linear, back(pairs, *pick(known, tables), *pick(used, cotangents))
        )
