"""The argument checks of ``Mamba``, ``Mamba2``, ``GatedDeltaNet`` and ``ShortConv``."""

import abc
from typing import Generic, TypeVar

from jax import Array
from jax.typing import DTypeLike

from seqkit._base import checks, compiling, meshes
from seqkit._base.arrays import select
from seqkit.layers.dense import check_weights, checked_input
from seqkit.ragged import Ragged, mark_broken, require_ragged
from seqkit.ragged.flags import Flags, read_flags
from seqkit.ragged.sharding import by_rows

State = TypeVar("State")


class Mixer(abc.ABC, Generic[State]):
    """Checks the arguments of ``__call__`` and ``step``. All arithmetic is in the subclass."""

    input_kernel: Array

    @property
    def input_size(self) -> int:
        return self.input_kernel.shape[-2]

    @abc.abstractmethod
    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> State: ...

    @abc.abstractmethod
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape that each weight should have."""

    @abc.abstractmethod
    def _whole(
        self, x: Ragged, state: State | None, reset: Array | None, done: Array | None
    ) -> tuple[State, Array]:
        """The final states and the outputs' values, for a batch that is zero at padding."""

    @abc.abstractmethod
    def _once(self, state: State, x: Array) -> tuple[State, Array]:
        """The next state and the output, for one step of one example."""

    @by_rows(flags=("reset", "done"))
    def __call__(
        self,
        x: Ragged,
        *,
        initial_state: State | None = None,
        reset: Flags = None,
        done: Flags = None,
        key: Array | None = None,
    ) -> tuple[State, Ragged]:
        """Runs along every sequence of ``x``, ``[rows, time, width]``, as any ``Layer`` does.

        Returns:
            The final states ``[num_segments, ...]``, which continue the sequences if passed as
            ``initial_state``, and the outputs ``[rows, time, width]``.
        """
        require_ragged("x", x)
        values = self._checked("x.values", x.values, x.segment_ids.shape)
        if initial_state is not None:
            zero = self.zero_state(x.num_segments, dtype=values.dtype)
            initial_state = checks.state("initial_state", initial_state, zero)
        reset, done, sources = read_flags(x, False, reset, done)
        state, y = _run(self, x.with_values(values), initial_state, reset, done)
        return mark_broken((state, x.with_values(y)), *sources)

    def step(self, state: State, x: Array) -> tuple[State, Array]:
        """One step of one example, ``[width]``. Use it for decoding, or as a cell."""
        x = self._checked("x", x, ())
        zero = self.zero_state(dtype=x.dtype)
        return meshes.gathered(self)._once(checks.state("state", state, zero, "one example's"), x)

    def _checked(self, name: str, x: Array, leading: tuple[int, ...]) -> Array:
        check_weights(self, self._shapes())
        return checked_input(name, x, leading, self.input_size, self.input_kernel)


@compiling.jit
def _run(
    layer: Mixer[State], x: Ragged, state: State | None, reset: Array | None, done: Array | None
) -> tuple[State, Array]:
    state, y = layer._whole(x.with_values(select(x.mask, x.values)), state, reset, done)
    return state, select(x.mask, y)
