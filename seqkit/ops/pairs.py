"""A sum over some pairs of blocks, whose time follows how many there are.

That number is data, so the loop is a ``while_loop``, which JAX cannot transpose. But the derivative
of such a sum, and the transpose of that, are again such sums. So it is a primitive, which has every
transform, and keeps nothing for the backward pass but its arguments.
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
    """Left block ``i`` meets the ``counts[i]`` right blocks from ``first[i]`` on."""

    first: Array
    counts: Array


@dataclasses.dataclass(frozen=True)
class PairSum:
    """Applies a function to each pair, and adds each of its results to one of the two blocks.

    Attributes:
        function: From entries of the tables to a list of results, all for ``group`` pairs.
        reads: For each table, ``[blocks, ...]``, whether the left or the right block picks from it.
        writes: The same for each result.
        sizes: How many left and right blocks there are.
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
        """With ``maximum``, it takes that in place of the sum. There is then no gradient."""
        ends = jnp.cumsum(pairs.counts, dtype=jnp.int32)

        def results(turn: Array) -> tuple[Sequence[Array], list[Array]]:
            numbers = turn * self.group + jnp.arange(self.group, dtype=jnp.int32)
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
            lambda turn, totals: list(map(written, totals, *results(turn))),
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
        known, used = [not own for own in linear], [d is not None for d in cotangents]
        if not any(used):
            return [None] * len(leaves)
        types = [table.aval for table in pick(linear, tables)]

        def transposed(*entries: Array) -> Leaves:
            fixed = merge(known, entries[: sum(known)])
            zeros = [jnp.zeros((total.group, *a.shape[total.depth + 1 :]), a.dtype) for a in types]
            _, pull_back = jax.vjp(
                lambda *own: pick(used, total.function(*merge(linear, own, fixed))),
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
