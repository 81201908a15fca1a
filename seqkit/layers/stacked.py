"""Several recurrent layers, one on top of another."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks, hardware
from seqkit._base.arrays import PyTree
from seqkit._base.summary import layer_repr
from seqkit.layers.containers import exact_structure, register_container
from seqkit.ops.dropout import dropout
from seqkit.ragged import Ragged, assemble, require_ragged
from seqkit.ragged.sharding import by_rows
from seqkit.rnn.cells.base import Cell
from seqkit.rnn.cells.lstm import LSTM
from seqkit.rnn.dynamic import dynamic_rnn

Direction = Literal["forward", "bidirectional", "alternating"]
DIRECTIONS = ("forward", "bidirectional", "alternating")
_OPTIONS = ("reset", "done", "reset_to", "shrink", "kernel", "remat", "unroll", "parallel")


@register_container
@dataclasses.dataclass(frozen=True, eq=False)
class StackedRNN:
    """A multi-layer RNN, in which each layer takes the outputs of the one below.

    Attributes:
        cells: One cell per layer, from the bottom up. A bidirectional stack has two per layer:
            forward, then backward. States come in the same order, as in PyTorch.
        direction: "forward"; "bidirectional", which concatenates both directions' outputs; or
            "alternating", where every second layer runs in reverse, as in the stacked LSTM of
            Paddle's book.
        dropout: The dropout rate on each layer's outputs, except the top layer's.
        recurrent_dropout: The dropout rate on each cell's state, as in ``dynamic_rnn``.

    Examples:
        >>> rnn = sk.StackedRNN.init(jax.random.key(0), 3, 8, direction="bidirectional")
        >>> states, y = rnn(sk.Ragged.from_padded(jnp.ones((2, 5, 3)), [5, 2]))
        >>> len(states), states[0].h.shape, y.values.shape
        (2, (2, 8), (2, 5, 16))
    """

    cells: Sequence[Cell]
    direction: Direction = dataclasses.field(default="forward", metadata={"static": True})
    dropout: float = dataclasses.field(default=0.0, metadata={"static": True})
    recurrent_dropout: float = dataclasses.field(default=0.0, metadata={"static": True})

    __repr__ = layer_repr

    def __post_init__(self) -> None:
        checks.choice("direction", self.direction, DIRECTIONS)
        checks.rate("dropout", self.dropout)
        checks.rate("recurrent_dropout", self.recurrent_dropout)

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        num_layers: int = 1,
        cell: type[Cell] = LSTM,
        direction: Direction = "forward",
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        **cell_options: object,
    ) -> StackedRNN:
        """A new stack of ``cell``, a class such as ``sk.GRU`` whose ``init`` takes the options."""
        if not hasattr(cell, "init"):
            raise TypeError(f"cell is {cell!r}. Pass a cell class, such as sk.LSTM or sk.GRU.")
        directions = 2 if direction == "bidirectional" else 1
        keys = jax.random.split(key, checks.integer("num_layers", num_layers) * directions)
        sizes = [
            input_size if i < directions else directions * hidden_size for i in range(len(keys))
        ]
        cells = (
            cell.init(k, n, hidden_size, **cell_options) for k, n in zip(keys, sizes, strict=True)
        )
        return cls(tuple(cells), direction, dropout, recurrent_dropout)

    @property
    def num_layers(self) -> int:
        return len(self.cells) // self._directions

    @property
    def output_size(self) -> int:
        return sum(cell.hidden_size for cell in self.cells[-self._directions :])

    @property
    def looks_ahead(self) -> bool:
        """Whether any cell runs in reverse."""
        return self.direction != "forward" and len(self.cells) > 1

    @property
    def _directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> tuple[PyTree, ...]:
        """Each cell's zero state, ``[*batch, hidden]``."""
        return tuple(cell.zero_state(*batch, dtype=dtype) for cell in self.cells)

    @by_rows(flags=("reset", "done"))
    def __call__(
        self,
        x: Ragged,
        *,
        initial_state: Sequence[PyTree] | None = None,
        key: Array | None = None,
        **options: Any,
    ) -> tuple[tuple[PyTree, ...], Ragged]:
        """Runs every layer.

        Args:
            x: The inputs, ``[rows, time, input_size]``.
            initial_state: A state ``[num_segments, ...]`` for each cell. Zeros by default.
            key: Turns dropout on. Leave it out to evaluate.
            **options: ``reset``, ``done``, ``reset_to``, ``shrink``, ``kernel``, ``remat``,
                ``unroll`` or ``parallel``, as in ``dynamic_rnn``. Only a forward stack takes the
                first three. ``reset_to`` is a scalar, or a state for each cell.

        Returns:
            Each cell's final state, and the top layer's outputs ``[rows, time, output_size]``.
        """
        require_ragged("x", x)
        self._check_options(options)
        states = self._states("initial_state", initial_state)
        restarts = self._states("reset_to", options.get("reset_to"))
        for layer in range(self.num_layers):
            options["reset_to"] = restarts[layer]
            if layer > 0 and key is not None:
                x = dropout(x, self.dropout, key=jax.random.fold_in(key, layer))
            indices = slice(layer * self._directions, (layer + 1) * self._directions)
            states[indices], outputs = self._layer(indices, x, states[indices], key, options)
            x = x.with_values(jnp.concatenate(outputs, axis=-1))
        return tuple(states), x

    def step(self, state: Sequence[PyTree], x: Array) -> tuple[tuple[PyTree, ...], Array]:
        """One step of one example through a forward stack, without dropout. It works as a cell."""
        self._require_forward("step")
        states = self._states("state", state)
        for i, cell in enumerate(self.cells):
            states[i], x = cell(states[i], x)
        return tuple(states), x

    def _layer(
        self,
        indices: slice,
        x: Ragged,
        states: list[PyTree],
        key: Array | None,
        options: dict[str, Any],
    ) -> tuple[list[PyTree], list[Array]]:
        """The final state and the outputs of each of one layer's cells."""
        cells, numbers = self.cells[indices], range(indices.start, indices.stop)
        rate, keys = 0.0, list[Array | None]([None] * len(cells))
        if key is not None and self.recurrent_dropout:
            rate = self.recurrent_dropout
            keys = [jax.random.fold_in(key, self.num_layers + i) for i in numbers]

        def run(
            cell: Cell, x: Ragged, state: PyTree, key: Array | None, reverse: bool
        ) -> tuple[PyTree, Array]:
            given = {**options, "recurrent_dropout": rate, "key": key, "reverse": reverse}
            state, y = dynamic_rnn(cell, x, initial_state=state, **given)
            return state, y.values

        # An accelerator can run both directions at once, but vmap would cancel the gain of shrink.
        if not hardware.on_cpu() and not options.get("shrink") and _can_stack(cells, states):
            return _side_by_side(functools.partial(run, reverse=False), cells, x, states, keys)
        backward = [self.direction != "forward" and i % 2 == 1 for i in numbers]
        results = list(map(run, cells, [x] * len(cells), states, keys, backward))
        return [state for state, _ in results], [y for _, y in results]

    def _states(self, name: str, states: Sequence[PyTree] | None) -> list[PyTree]:
        count = len(self.cells)
        if count == 0 or count % self._directions:
            raise ValueError(f"cells has {count} cells. Pass {self._directions} for each layer.")
        each = (None,) * count
        return list(each if states is None else checks.state(name, states, each))

    def _check_options(self, options: Mapping[str, object]) -> None:
        for name, value in options.items():
            checks.choice("option", name, _OPTIONS)
            if name in ("reset", "done", "reset_to") and value is not None:
                self._require_forward(name)

    def _require_forward(self, name: str) -> None:
        if self.direction != "forward":
            raise ValueError(
                f"{name} is for streams, which cannot look ahead, but direction is "
                f'"{self.direction}". Build the stack with direction="forward".'
            )


def _can_stack(cells: Sequence[Cell], states: Sequence[PyTree]) -> bool:
    """Whether there are two cells of one class, whose weights and states have the same types."""
    if len(cells) != 2 or not all(hasattr(a, "dtype") for a in jax.tree.leaves((cells, states))):
        return False
    first, second = (
        (exact_structure(pair), list(map(jax.typeof, jax.tree.leaves(pair))))
        for pair in zip(cells, states, strict=True)
    )
    return first == second


def _side_by_side(
    run: Callable[..., tuple[PyTree, Array]],
    cells: Sequence[Cell],
    x: Ragged,
    states: list[PyTree],
    keys: list[Array | None],
) -> tuple[list[PyTree], list[Array]]:
    """Runs both directions in one loop. The backward cell runs forward over flipped rows."""
    flipped = assemble(
        *jax.tree.map(lambda a: a[:, ::-1], (x.values, x.segment_ids)), x.segment_mask
    )
    pairs = zip(cells, (x, flipped), states, keys, strict=True)
    finals, y = jax.vmap(run)(*jax.tree.map(lambda *both: jnp.stack(both), *pairs))
    return [jax.tree.map(operator.itemgetter(i), finals) for i in (0, 1)], [y[0], y[1, :, ::-1]]
