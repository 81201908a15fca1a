"""The protocol that every layer implements."""

import inspect
from typing import NoReturn, Protocol, runtime_checkable

from jax import Array
from jax.typing import DTypeLike

from seqkit._base.arrays import PyTree
from seqkit.ragged import Ragged
from seqkit.ragged.flags import Flags


@runtime_checkable
class Layer(Protocol):
    """An immutable pytree that runs along whole sequences, in pieces, or step by step.

    All three give the same results. A class needs only these methods, and no base class.
    ``sk.check_layer`` tests an implementation against the protocol.

    Two things are optional:

    - A layer whose outputs depend on later steps has the attribute ``looks_ahead = True``. It runs
      on whole sequences only: its ``step`` and an ``initial_state`` raise a ``ValueError``.
    - A layer that reads a second batch, as cross-attention does, gives ``__call__`` the keyword
      ``context``. It keeps what it needs of that batch in the state that it returns.
    """

    def __call__(
        self,
        x: Ragged,
        *,
        initial_state: PyTree = None,
        reset: Flags = None,
        done: Flags = None,
        key: Array | None = None,
    ) -> tuple[PyTree, Ragged]:
        """Runs along every sequence of a batch.

        Args:
            x: The inputs.
            initial_state: ``[num_segments, ...]``, from ``zero_state`` or from an earlier call.
            reset: Flags each episode's first step, which sees nothing before it.
            done: Flags each episode's last step instead. After it, the state is the zero state.
            key: Turns dropout on, if the layer has any.

        Returns:
            The final states, and the outputs, laid out like ``x`` and zero at padding.
        """

    def step(self, state: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        """One step of one example, without dropout. Use ``vmap`` for a batch."""

    def zero_state(
        self, *batch: int, dtype: DTypeLike | None = None, max_length: int | None = None
    ) -> PyTree:
        """The state before any step, ``[*batch, ...]``.

        Args:
            *batch: The leading axes.
            dtype: The dtype of the inputs to come. By default, that of the weights.
            max_length: The capacity of a KV cache, in steps. A layer without one ignores it.
        """


def looks_ahead(layer: object) -> bool:
    return bool(getattr(layer, "looks_ahead", False))


def takes_context(layer: Layer) -> bool:
    return "context" in inspect.signature(layer.__call__).parameters


def refuse_streaming(layer: object, what: str, remedy: str) -> NoReturn:
    """The error for the ``step`` or the ``initial_state`` of a layer that looks ahead."""
    raise ValueError(
        f"This {type(layer).__name__} looks ahead, so it runs on whole sequences only and cannot "
        f"{what}. {remedy}"
    )
