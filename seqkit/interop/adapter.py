"""The ``nnx.Module`` that ``to_nnx`` makes. Only this file imports Flax."""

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
    """Holds a layer's leaves as variables, named by their paths, and puts it together to call."""

    num_feature_axes = 1  # This and initialize_carry are what nnx.RNN asks of a cell.

    def __init__(self, layer: PyTree, *, rngs: nnx.Rngs | None = None) -> None:
        leaves = jax.tree.leaves_with_path(layer)
        if not all(hasattr(leaf, "shape") for _, leaf in leaves):
            raise TypeError(
                f"layer is a {type(layer).__name__}, which is not a pytree of arrays. "
                "Pass a cell or layer as its init returns it."
            )
        arrays = {_name(path): jnp.asarray(leaf) for path, leaf in leaves}
        self.weights = nnx.Dict(
            {k: nnx.Param(a) if is_floating(a) else nnx.Variable(a) for k, a in arrays.items()}
        )
        self.order = tuple(arrays)
        self.structure = nnx.static(flatten(layer)[1])
        self.drops = _has_dropout(layer)
        self.deterministic = False
        self.rngs = nnx.data(rngs["dropout"].fork() if self.drops and rngs is not None else None)

    @property
    def layer(self) -> PyTree:
        """The seqkit layer, with the present weights."""
        return self.structure.unflatten(self.weights[name].get_value() for name in self.order)

    def __seqkit_cell__(self) -> PyTree:
        return self.layer

    def __call__(self, *args: Any, **options: Any) -> Any:
        if self.drops and not self.deterministic and "key" not in options:
            if self.rngs is None:
                raise ValueError(
                    "The layer has dropout, but no keys for it. Pass rngs to to_nnx or a key to "
                    "this call, or turn dropout off with module.eval()."
                )
            options["key"] = self.rngs()
        layer = self.layer
        return (_batched(layer) if isinstance(layer, Cell) else layer)(*args, **options)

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
        """What ``nnx.view`` calls.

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


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
