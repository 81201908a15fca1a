"""Token embeddings and learned positions as layers."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import as_index, is_concrete, mark_invalid, select, take, wide, widen
from seqkit._base.division import Division
from seqkit._base.summary import layer_repr
from seqkit.layers.dense import checked_input, require_floating
from seqkit.ops.lookup import lookup, require_ids
from seqkit.ops.matmul import take_rows
from seqkit.ragged import Ragged, mark_broken, require_ragged
from seqkit.ragged.flags import Flags, episodes, read_flags
from seqkit.ragged.sharding import by_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Positions:
    """Adds a learned position embedding to each step. Positions restart in each episode.

    Use it on vectors, such as audio frames, or as the first layer of a ``CausalLM``'s body. Its
    state is the number of steps so far. A step beyond the table is an error, or under ``jit``
    gives NaN.

    Attributes:
        table: ``[max_positions, width]``.

    Examples:
        >>> state, y = sk.Positions(jnp.array([[10.0], [20.0]]))(sk.pack([[[1.0], [2.0]]]))
        >>> state.tolist(), y.values.tolist()
        ([2], [[[11.0], [22.0]]])
    """

    table: Array

    __repr__ = layer_repr

    @classmethod
    def init(
        cls,
        key: Array,
        max_positions: int,
        width: int,
        *,
        scale: float = 1.0,
        dtype: DTypeLike = jnp.float32,
    ) -> Positions:
        """A new table, normal with a standard deviation of ``scale``: use that of the inputs."""
        return cls(_normal(key, "max_positions", max_positions, width, scale, dtype))

    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> Array:
        """Position 0, as int32 ``[*batch]``."""
        return jnp.zeros(batch, jnp.int32)

    @by_rows(flags=("reset", "done"))
    def __call__(
        self,
        x: Ragged,
        *,
        initial_state: Array | None = None,
        reset: Flags = None,
        done: Flags = None,
        key: Array | None = None,
    ) -> tuple[Array, Ragged]:
        """Runs along every sequence of ``x``, ``[rows, time, width]``, as any ``Layer`` does."""
        require_ragged("x", x)
        values = self._checked("x.values", x.values, x.segment_ids.shape)
        if initial_state is not None:
            initial_state = self._state("initial_state", initial_state, (x.num_segments,))
        reset, done, sources = read_flags(x, False, reset, done)
        state, positions = _count(x.with_values(()), initial_state, reset, done)
        self._require_in_table(positions)
        y = _add_rows(self.table, values, positions, x.mask)
        return mark_broken((state, x.with_values(y)), *sources)

    def step(self, state: Array, x: Array) -> tuple[Array, Array]:
        """One step of one example, ``[width]``."""
        x, position = self._checked("x", x, ()), self._state("state", state, ())
        self._require_in_table(position)
        return position + 1, _add_rows(self.table, x, position, jnp.ones((), bool))

    def _checked(self, name: str, x: Array, leading: tuple[int, ...]) -> Array:
        _require_matrix("table", self.table, "max_positions")
        return checked_input(name, x, leading, self.table.shape[1], self.table)

    def _state(self, name: str, state: Array, batch: tuple[int, ...]) -> Array:
        like = jax.ShapeDtypeStruct(batch, jnp.int32)
        return checks.state(name, checks.integers(name, state), like, "what zero_state gives")

    def _require_in_table(self, positions: Array) -> None:
        size = self.table.shape[0]
        if is_concrete(positions) and (bad := as_index(positions, size)[1]).any():
            raise ValueError(
                f"A sequence reaches position {positions[bad].max()}, but the learned positions "
                f"run from 0 to {size - 1}. Shorten the sequence, or raise max_positions."
            )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Embedding:
    """A ``Layer`` from token ids to vectors, with learned positions if it has them.

    Its state is that of ``Positions``, or ``()``. An id outside the vocabulary is an error, or
    under ``jit`` gives NaN.

    Attributes:
        embedding: ``[vocabulary, width]``.
        positions: ``[max_positions, width]``, or None. They restart in each sequence and episode.

    Examples:
        >>> layer = sk.Embedding.init(jax.random.key(0), 100, 8, max_positions=16)
        >>> layer(sk.pack([[5, 6, 7], [8]]))[1].values.shape
        (2, 3, 8)
    """

    embedding: Array
    positions: Array | None = None

    __repr__ = layer_repr

    @classmethod
    def init(
        cls,
        key: Array,
        vocabulary: int,
        width: int,
        *,
        max_positions: int | None = None,
        scale: float = 1.0,
        dtype: DTypeLike = jnp.float32,
    ) -> Embedding:
        """A new layer. Its tables are normal, with a standard deviation of ``scale``."""
        keys = jax.random.split(key)
        embedding = _normal(keys[0], "vocabulary", vocabulary, width, scale, dtype)
        if max_positions is None:
            return cls(embedding)
        return cls(embedding, _normal(keys[1], "max_positions", max_positions, width, scale, dtype))

    def division(self) -> Division:
        """Tensor parallelism divides the vocabulary."""
        return Division({"embedding": 0})

    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> Array | tuple[()]:
        """Position 0, as int32 ``[*batch]``, or ``()`` if the layer has no positions."""
        return () if self.positions is None else Positions(self.positions).zero_state(*batch)

    def __call__(
        self,
        x: Ragged,
        *,
        initial_state: Array | None = None,
        reset: Flags = None,
        done: Flags = None,
        key: Array | None = None,
    ) -> tuple[Array | tuple[()], Ragged]:
        """Embeds the ids ``x``, ``[rows, time]``, with the arguments of any ``Layer``."""
        require_ids("x", x, *self._vocabulary())
        checks.shape("x.values", x.values, x.segment_ids.shape, "[rows, time]")
        y = lookup(self.embedding, x)
        if self.positions is not None:
            return Positions(self.positions)(y, initial_state=initial_state, reset=reset, done=done)
        if initial_state is not None:
            checks.state("initial_state", initial_state, ())
        return (), mark_broken(y, *read_flags(x, False, reset, done)[2])

    def step(self, state: Array, x: ArrayLike) -> tuple[Array | tuple[()], Array]:
        """One token of one example."""
        token, (size, remedy) = checks.integers("x", x), self._vocabulary()
        checks.shape("x", token, (), "one token (vmap maps a batch)")
        checks.in_range("x", token, size, remedy)
        index, bad = as_index(token, size)
        y = mark_invalid(bad, take_rows(self.embedding, index))
        if self.positions is None:
            return checks.state("state", state, ()), y
        return Positions(self.positions).step(state, y)

    def _vocabulary(self) -> tuple[int, str]:
        """Its size, and what to tell the user about an id outside it."""
        _require_matrix("embedding", self.embedding, "vocabulary")
        size, width = self.embedding.shape
        if self.positions is not None:
            shape = (*self.positions.shape[:1], width)
            checks.shape("positions", self.positions, shape, "[max_positions, width]")
        return size, f"The vocabulary has {size} tokens."


def _normal(key: Array, name: str, rows: int, width: int, scale: float, dtype: DTypeLike) -> Array:
    require_floating(dtype)
    shape = checks.integer(name, rows), checks.integer("width", width)
    return (scale * jax.random.normal(key, shape, wide(dtype))).astype(dtype)


def _require_matrix(name: str, table: Array, rows: str) -> None:
    if len(table.shape) != 2:
        raise ValueError(f"{name} has shape {table.shape}. Pass [{rows}, width].")


@compiling.jit
def _count(
    x: Ragged, initial: Array | None, reset: Array | None, done: Array | None
) -> tuple[Array, Array]:
    """Each sequence's next position, and each step's position, which is 0 at padding."""
    episode = episodes(x, reset, done)
    final, positions = episode.tail, episode.positions
    if initial is not None:
        final += select(episode.unbroken, initial)
        positions += select(episode.continuing, take(initial, x.segment_ids))
    return final, select(x.mask, positions)


@compiling.jit
def _add_rows(table: Array, x: Array, positions: Array, real: Array) -> Array:
    index, bad = as_index(positions, table.shape[0])
    rows = take_rows(table, jnp.where(real, index, -1))
    y = (widen(x) + rows.astype(wide(x.dtype))).astype(x.dtype)
    return select(real, mark_invalid(bad, y))
