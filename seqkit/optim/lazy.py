"""Runs an Optax optimiser on only the rows that have a gradient."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
from jax import Array

from seqkit._base.arrays import PyTree, flatten, put, select
from seqkit.optim.on_rows import OnRows, Rows, refusal
from seqkit.optim.rows import is_sparse

if TYPE_CHECKING:
    import optax

_RULES = "AdaDelta Adam Amsgrad Belief Lion Rms RmsWithCount Rss RStdDev"
_STATISTICS = ["TraceState", *(f"ScaleBy{rule}State" for rule in _RULES.split())]


def lazy(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimiser so that a ``SparseRows`` gradient updates only its rows, as in LazyAdam.

    The other rows keep their values and their ``opt_state``, and get no weight decay. SGD and
    Adagrad therefore match their dense results, and other optimisers match theirs on the rows that
    every step reads. ``opt_state`` has the same structure as the wrapped optimiser's. Apply the
    updates with ``sk.apply_updates``.

    Args:
        optimizer: An element-wise optimiser, such as SGD with or without momentum, Adagrad,
            RMSProp, Adam or AdamW. Schedules, masks, and clipping the gradient by its global norm
            may be part of it. Anything else raises an error at the first update.

    Examples:
        >>> import optax
        >>> table, optimizer = jnp.zeros(3), sk.lazy(optax.sgd(0.5))
        >>> rows = sk.SparseRows.of(jnp.array([1]), jnp.array([4.0]), 3)
        >>> updates, _ = optimizer.update(rows, optimizer.init(table))
        >>> sk.apply_updates(table, updates).tolist()
        [0.0, -2.0, 0.0]
    """
    import optax  # Not at the top, so that importing seqkit stays quick.

    inner = optax.with_extra_args_support(optimizer)

    def update(
        grads: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        nodes, structure = flatten(grads, is_sparse)
        tables = {i: node.checked() for i, node in enumerate(nodes) if is_sparse(node)}
        if not tables:
            return inner.update(grads, state, params, **extra)
        row_grads = structure.unflatten(
            tables[i].values if i in tables else n for i, n in enumerate(nodes)
        )
        found = OnRows(tables).run(
            functools.partial(inner.update, **extra), row_grads, state, params
        )
        steps, (old, state_structure) = found[: len(nodes)], flatten(state)
        for i, rows in tables.items():
            step = steps[i]
            values = step.values[:-1] if isinstance(step, Rows) else rows.pick(step)
            steps[i] = dataclasses.replace(rows, values=select(rows.ids < rows.size, values))

        def stored(new: Array | Rows, old: Array, known: bool) -> Array:
            if not isinstance(new, Rows):
                return new
            if not known:
                raise refusal("keeps something for each row that may be due in a later step")
            return put(old, tables[new.table].ids, new.values[:-1].astype(old.dtype))

        kept = map(stored, found[len(nodes) :], old, _running_statistics(state))
        return structure.unflatten(steps), state_structure.unflatten(kept)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _running_statistics(state: PyTree) -> list[bool]:
    """Which leaves need no update until their row is read again. Accumulated gradients do."""
    import optax

    def is_known(node: object) -> bool:
        return isinstance(node, tuple(getattr(optax, name, ()) for name in _STATISTICS))

    return [is_known(n) for n in jax.tree.leaves(state, is_known) for _ in jax.tree.leaves(n)]
