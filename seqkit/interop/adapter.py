"""The ``nnx.Module`` that ``to_nnx`` makes. Only this file imports Flax."""

import functools
import operator
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from seqkit._base.arrays import PyTree, flatten, is_floating
from seqkit.layers.combinators import Residual
from seqkit.layers.stacked import StackedRNN
from seqkit.rnn.cells.base import Cell, Step


class Adapter(nnx.Module):
    """Holds a layer's leaves as nnx variables, and rebuilds the layer from them for each call.

    Attributes:
        weights: The variables, in dicts that are nested as the layer is, so that nnx's path filters
            see each name and index.
    """

    num_feature_axes = 1  # This and initialize_carry are what nnx.RNN needs from a cell.

    def __init__(self, layer: PyTree, *, rngs: nnx.Rngs | None = None) -> None:
        leaves = jax.tree.leaves_with_path(layer)
        if not all(hasattr(leaf, "shape") for _, leaf in leaves):
            raise TypeError(
                f"layer is a {type(layer).__name__}, which is not a pytree of arrays. "
                "Pass a cell or layer as its init returns it."
            )
        weights: dict[Any, Any] = {}
        self.paths = tuple(_keys(path) for path, _ in leaves)
        for (*parents, last), (_, leaf) in zip(self.paths, leaves, strict=True):
            branch = functools.reduce(lambda node, key: node.setdefault(key, {}), parents, weights)
            array = jnp.asarray(leaf)
            branch[last] = nnx.Param(array) if is_floating(array) else nnx.Variable(array)
        self.weights = nnx.data(weights)
        self.structure = nnx.static(flatten(layer)[1])
        self.has_dropout = _has_dropout(layer)
        self.deterministic = False
        self.rngs = nnx.data(
            rngs["dropout"].fork() if self.has_dropout and rngs is not None else None
        )

    @property
    def layer(self) -> PyTree:
        """The seqkit layer, with the current weights."""
        root: Any = self.weights
        variables = (functools.reduce(operator.getitem, path, root) for path in self.paths)
        return self.structure.unflatten(variable.get_value() for variable in variables)

    def __seqkit_cell__(self) -> PyTree:
        return self.layer

    def __call__(self, *args: Any, **options: Any) -> Any:
        if self.has_dropout and not self.deterministic and "key" not in options:
            if self.rngs is None:
                raise ValueError(
                    "The layer has dropout, but no keys for it. Pass rngs to to_nnx or a key to "
                    "this call, or turn dropout off with module.eval()."
                )
            options["key"] = self.rngs()
        layer = self.layer
        result = (_batched(layer) if isinstance(layer, Cell) else layer)(*args, **options)
        # nnx.tabulate sets this attribute on the copy of the module that it runs.
        if "_nnx_tabulate_id" in vars(self) and type(result) is tuple:
            return _FlatTuple(result)
        return result

    def initialize_carry(
        self, input_shape: tuple[int, ...], rngs: nnx.Rngs | None = None
    ) -> PyTree:
        """A cell's zero state, for one step's inputs ``[*batch, input_size]``."""
        if not isinstance(layer := self.layer, Cell):
            raise TypeError(
                f"The layer is a {type(layer).__name__}, not a cell, so nnx.RNN cannot run it. "
                "Call a stack on sk.Ragged.from_padded(inputs, lengths)."
            )
        return layer.zero_state(*input_shape[:-1])

    def set_view(self, deterministic: bool | None = None) -> None:
        """Called by ``nnx.view``.

        Args:
            deterministic: Turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def __getattr__(self, name: str) -> Any:
        """The layer's own attributes and methods, such as ``zero_state`` and ``nce_loss``."""
        if name.startswith("_") or name == "layer" or "structure" not in vars(self):
            raise AttributeError(name)
        return getattr(self.layer, name)


def _has_dropout(node: object) -> bool:
    if isinstance(node, StackedRNN):
        return bool(node.dropout or node.recurrent_dropout)
    if isinstance(node, Residual) and node.dropout:
        return True
    children = jax.tree.leaves(node, is_leaf=lambda other: other is not node)
    return any(child is not node and _has_dropout(child) for child in children)


def _batched(cell: Cell) -> Step:
    """Flax's cells take any leading axes, where seqkit's take one example."""

    def step(state: PyTree, x: Array) -> tuple[PyTree, Array]:
        return jax.vmap(step)(state, x) if np.ndim(x) > 1 else cell(state, x)

    return step


def _keys(path: jax.tree_util.KeyPath) -> tuple[Hashable, ...]:
    """A leaf's path as nnx spells paths: names, and integers for positions."""
    keys = (getattr(entry, "idx", jax.tree_util.keystr((entry,), simple=True)) for entry in path)
    return tuple(keys) or ("value",)


class _FlatTuple(tuple):
    """A tuple that shows JAX its leaves as direct children, each named by its whole path.

    ``nnx.tabulate`` cannot print a tuple that holds a named tuple or a ``Ragged``, which is what a
    layer returns. It can print this.
    """

    def flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        leaves, structure = jax.tree.flatten_with_path(tuple(self))
        names = (jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves)
        keys = map(jax.tree_util.DictKey, names)
        return [(key, leaf) for key, (_, leaf) in zip(keys, leaves, strict=True)], structure


jax.tree_util.register_pytree_with_keys(
    _FlatTuple,
    _FlatTuple.flatten_with_keys,
    lambda structure, leaves: _FlatTuple(structure.unflatten(leaves)),
)
