"""The protocol that every layer implements."""

from typing import Protocol, runtime_checkable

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
