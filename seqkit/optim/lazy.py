"""Runs an Optax optimiser on only the rows that have a gradient."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
from jax import Array

from seqkit._base.arrays import PyTree, flatten, put, select
from seqkit.optim import vetting
from seqkit.optim.rows import is_sparse

if TYPE_CHECKING:
    import optax


def lazy(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """The same optimiser, which of a ``SparseRows`` gradient visits only those rows.

    Other rows keep their values and their moments, and do not decay. So SGD and Adagrad give their
    dense results, and Adam is PyTorch's ``SparseAdam``. The state is the optimiser's own. Add the
    updates with ``sk.apply_updates``.

    Args:
        optimizer: One that works element by element, such as SGD with or without momentum, Adagrad,
            RMSProp, Adam or AdamW. Schedules, masks, and clipping the gradient by its global norm
            may be part of it. One that needs the other rows is refused at its first update.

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
        few = structure.unflatten(
            tables[i].values if i in tables else n for i, n in enumerate(nodes)
        )
        owners = vetting.owners_of_state(inner, few, list(tables), extra)
        whole, state_structure = flatten(state)

        def picked(leaves: list[Array], owners: Iterable[int | None]) -> list[Array]:
            pairs = zip(leaves, owners, strict=True)
            return [tables[i].pick(leaf) if i in tables else leaf for leaf, i in pairs]

        if params is not None:
            params = structure.unflatten(picked(jax.tree.leaves(params), range(len(nodes))))
        updates, state = inner.update(
            few, state_structure.unflatten(picked(whole, owners)), params, **extra
        )
        triples = zip(whole, jax.tree.leaves(state), owners, strict=True)
        state = [
            new if i is None else put(old, tables[i].ids, new.astype(old.dtype))
            for old, new, i in triples
        ]
        steps = jax.tree.leaves(updates)
        for i, rows in tables.items():
            steps[i] = dataclasses.replace(rows, values=select(rows.ids < rows.size, steps[i]))
        return structure.unflatten(steps), state_structure.unflatten(state)

    return optax.GradientTransformationExtraArgs(inner.init, update)
