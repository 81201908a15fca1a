"""Gives each step of the scan its sequence's context, without storing a copy for each step."""

import functools
from collections.abc import Callable

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

from seqkit._base import meshes
from seqkit._base.arrays import PyTree, take, varying_as
from seqkit.ragged import Ragged, assemble
from seqkit.rnn.backends.call import Call, Result
from seqkit.rnn.cells.base import Step


def looked_up(call: Call) -> Call:
    """An equivalent call with no context, whose cell finds the context by its sequence's id."""
    step = _reading(call.cell, functools.partial(take, varying_as(call.context, call.x)))
    return call._replace(cell=step, x=with_ids(call.x), context=None)


def on_sharded_rows(call: Call) -> Step:
    """One step of all the rows of ``with_ids(call.x)``, which are sharded over a mesh.

    Each device adds to the gradient of its own copy of the context, so that the devices exchange
    gradients once, after the loop.
    """
    rows = meshes.sharding_of(call.x.segment_ids)
    if rows is None or rows.spec[0] is None:
        return _reading(jax.vmap(call.cell), functools.partial(take, call.context))

    def copied(leaf: Array) -> Array:
        whole = meshes.placed(leaf, rows)
        return meshes.placed(lax.broadcast(whole, [meshes.device_count(rows)]), rows, rows.spec[0])

    def local(copy: PyTree, ids: Array) -> PyTree:
        return take(jax.tree.map(lambda leaf: leaf[0], copy), ids)

    split = PartitionSpec(rows.spec[0])
    look_up = meshes.per_device(local, rows, (split, split), split)
    copies = jax.tree.map(copied, call.context)
    return _reading(jax.vmap(call.cell), functools.partial(look_up, copies))


def with_ids(x: Ragged) -> Ragged:
    return assemble((x.values, x.segment_ids), x.segment_ids, x.segment_mask)


def _reading(cell: Callable[..., Result], look_up: Callable[[Array], PyTree]) -> Step:
    """The backward pass keeps only the results of matmuls, and so looks the context up again."""

    def step(state: PyTree, now: tuple[PyTree, Array]) -> Result:
        return cell(state, now[0], look_up(now[1]))

    return jax.checkpoint(step, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable)
