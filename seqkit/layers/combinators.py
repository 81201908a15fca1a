"""Layers that are made of layers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from seqkit._base import checks
from seqkit._base.arrays import PyTree, flatten, select, varying_as
from seqkit._base.summary import layer_repr
from seqkit.layers.containers import exact_structure, register_container
from seqkit.layers.protocol import Layer, looks_ahead, takes_context
from seqkit.ops.dropout import dropout
from seqkit.ragged import Ragged, laid_out_like, mark_broken, require_ragged
from seqkit.ragged.flags import Flags
from seqkit.rnn.cells.base import Cell

States = tuple[PyTree, ...]


@register_container
@dataclasses.dataclass(frozen=True, eq=False)
class Sequential:
    """Layers applied one after another. The state is a tuple of the layers' states.

    Neither option changes the structure of the weights or the state, or any result beyond rounding.

    Attributes:
        layers: Any objects that implement the ``Layer`` protocol.
        remat: Gradient checkpointing: keeps only each layer's input for the backward pass, and
            recomputes the rest.
        scan: Runs the layers in a ``lax.scan``, so that only one is compiled. It costs a copy of
            the weights. The layers must have the same class, shapes and options, and must keep
            their input's shape and dtype.

    Examples:
        >>> rnn = sk.StackedRNN.init(jax.random.key(0), 3, 8)
        >>> stack = sk.Sequential([sk.Stepwise(jnp.exp), rnn])
        >>> (_, (lstm,)), y = stack(sk.pack([np.ones((5, 3))]))
        >>> lstm.h.shape, y.values.shape
        ((1, 8), (1, 5, 8))
    """

    layers: Sequence[Layer]
    _: dataclasses.KW_ONLY
    remat: bool = dataclasses.field(default=False, metadata={"static": True})
    scan: bool = dataclasses.field(default=False, metadata={"static": True})

    __repr__ = layer_repr

    def __post_init__(self) -> None:
        if isinstance(self.layers, list | Iterator):
            object.__setattr__(self, "layers", tuple(self.layers))

    @property
    def looks_ahead(self) -> bool:
        """Whether any of the layers sees later steps."""
        return any(map(looks_ahead, self._layers()))

    @property
    def reads_context(self) -> bool:
        """Whether any of the layers reads a ``context``."""
        return any(map(reads_context, self._layers()))

    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> States:
        """Each layer's zero state."""
        return tuple(
            layer.zero_state(*batch, dtype=dtype, max_length=max_length) for layer in self._layers()
        )

    def __call__(
        self,
        x: Ragged,
        *,
        initial_state: States | None = None,
        reset: Flags = None,
        done: Flags = None,
        key: Array | None = None,
        context: Ragged | None = None,
    ) -> tuple[States, Ragged]:
        """Runs every layer, as any ``Layer`` does. Each gets the flags, and a key of its own.

        ``context`` goes to the layers that take one, such as ``CrossAttention``. It is an error if
        none does.
        """
        require_ragged("x", x)
        if context is not None:
            require_reader(self)
        layers = self._layers()
        states = (None,) * len(layers)
        if initial_state is not None:
            states = checks.state("initial_state", initial_state, states)

        def run(values: PyTree, entry: tuple[Layer, PyTree, Array | int]) -> tuple[PyTree, PyTree]:
            layer, state, index = entry
            layer_key = None if key is None else jax.random.fold_in(key, index)
            options = {"initial_state": state, "reset": reset, "done": done, "key": layer_key}
            if context is not None and reads_context(layer):
                options["context"] = context
            state, y = layer(x.with_values(values), **options)
            if y.segment_ids is not x.segment_ids:
                y = laid_out_like("A layer's output", y, "its input", x)
                y = mark_broken(y, y)
            return y.values, state

        if self.remat:
            run = _checkpointed(run, prevent_cse=not self.scan)
        if self.scan and layers:
            each = _stacked(layers, "layers"), _stacked(states, "initial_state")
            indices = jnp.arange(len(layers), dtype=jnp.int32)
            start = varying_as(x.values, (x, each, context))
            values, finals = lax.scan(run, start, (*each, indices))
            leaves, structure = flatten(finals)
            parts = [jnp.unstack(leaf) for leaf in leaves]
            unstacked = (structure.unflatten(part[i] for part in parts) for i in range(len(layers)))
            return tuple(unstacked), x.with_values(values)
        values, finals = x.values if layers else select(x.mask, x.values), []
        for entry in zip(layers, states, range(len(layers)), strict=True):
            values, state = run(values, entry)
            finals.append(state)
        return tuple(finals), x.with_values(values)

    def step(self, state: States, x: PyTree) -> tuple[States, PyTree]:
        """One step of one example through every layer."""
        layers = self._layers()
        states = list(checks.state("state", state, (None,) * len(layers)))
        for i, layer in enumerate(layers):
            states[i], x = layer.step(states[i], x)
        return tuple(states), x

    def _layers(self) -> Sequence[Layer]:
        if not isinstance(self.layers, tuple):
            raise TypeError(f"layers is a {type(self.layers).__name__}. Pass a list of layers.")
        for i, layer in enumerate(self.layers):
            require_layer(f"layers[{i}]", layer)
        return self.layers


@register_container
@dataclasses.dataclass(frozen=True, eq=False)
class Residual(Sequential):
    """``x + scale * dropout(Sequential(layers)(x))``, with ``Sequential``'s state and options.

    Attributes:
        scale: Multiplies the output of the layers, before it is added to ``x``.
        dropout: The dropout rate on that output. It applies only if the call has a key.

    Examples:
        >>> sk.Residual([sk.Stepwise(jnp.square)])(sk.pack([[2.0, 3.0]]))[1].values.tolist()
        [[6.0, 12.0]]
    """

    _: dataclasses.KW_ONLY
    scale: float = dataclasses.field(default=1.0, metadata={"static": True})
    dropout: float = dataclasses.field(default=0.0, metadata={"static": True})

    __repr__ = layer_repr

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.rate("dropout", self.dropout)

    def __call__(
        self,
        x: Ragged,
        *,
        initial_state: States | None = None,
        reset: Flags = None,
        done: Flags = None,
        key: Array | None = None,
        context: Ragged | None = None,
    ) -> tuple[States, Ragged]:
        """Runs the layers, and adds their outputs to ``x``."""
        state, y = super().__call__(
            x, initial_state=initial_state, reset=reset, done=done, key=key, context=context
        )
        if key is not None and self.dropout:
            y = dropout(y, self.dropout, key=jax.random.fold_in(key, len(self.layers)))
        return state, x.with_values(self._added(select(x.mask, x.values), y.values))

    def step(self, state: States, x: PyTree) -> tuple[States, PyTree]:
        """One step of one example."""
        state, y = super().step(state, x)
        return state, self._added(x, y)

    def _added(self, x: PyTree, y: PyTree) -> PyTree:
        shapes = [jax.tree.map(jnp.shape, tree) for tree in (x, y)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"A Residual's layers turned {shapes[0]} into {shapes[1]}, which cannot be added. "
                "End them with a layer that gives the input's width."
            )
        return jax.tree.map(lambda a, b: a + (b if self.scale == 1 else self.scale * b), x, y)


def require_layer(name: str, layer: object) -> None:
    if isinstance(layer, Cell):
        remedy = "It is a cell, so pass sk.StackedRNN([cell])."
    elif isinstance(layer, type):
        remedy = "Make one with its init."
    elif not all(hasattr(layer, method) for method in ("step", "zero_state")):
        remedy = "Give it the methods of sk.Layer, or wrap a function in sk.Stepwise."
    else:
        return
    raise TypeError(f"{name} is a {type(layer).__name__}, not a layer. {remedy}")


def reads_context(layer: Layer) -> bool:
    """A container's signature does not show what it holds, so it says whether anything reads it."""
    declared = getattr(layer, "reads_context", None)
    return takes_context(layer) if declared is None else bool(declared)


def require_reader(layer: Layer) -> None:
    """Refuses a context that would be ignored."""
    if not reads_context(layer):
        raise ValueError(
            f"A context was given, but nothing in this {type(layer).__name__} reads one. "
            "Add an sk.CrossAttention, or leave context out."
        )


def _stacked(trees: Sequence[PyTree], name: str) -> PyTree:
    forms = [_form(tree) for tree in trees]
    if odd := [i for i, form in enumerate(forms) if form != forms[0]]:
        raise ValueError(
            f"scan is True, but {name}[{odd[0]}] differs from {name}[0] in its class, shapes or "
            "options. "
            "Make each repeating group one Sequential, or leave scan off."
        )
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _form(tree: PyTree) -> tuple[object, ...]:
    return exact_structure(tree), [
        (jnp.shape(a), jnp.result_type(a)) for a in jax.tree.leaves(tree)
    ]


def _checkpointed(function: Callable[..., PyTree], *, prevent_cse: bool) -> Callable[..., PyTree]:
    """``jax.checkpoint``, which reuses a trace only for arguments of the same classes."""

    @functools.cache
    def for_structure(structure: object) -> Callable[..., PyTree]:
        return jax.checkpoint(lambda *args: function(*args), prevent_cse=prevent_cse)

    return lambda *args: for_structure(exact_structure(args))(*args)
