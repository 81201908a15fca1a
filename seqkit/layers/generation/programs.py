"""How generation runs its programs, and the few sizes for which it compiles them."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base.arrays import PyTree, is_concrete
from seqkit.decoding import closures
from seqkit.layers.generation.request import Request
from seqkit.layers.language import CausalLM
from seqkit.ragged import Ragged, assemble

T = TypeVar("T")

_SMALLEST_BUCKET = 32
# A small batch gets this many steps in all, so that most of its calls share one bucket.
_FEWEST_SLOTS = 1024


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Programs:
    """Runs functions of one model under ``jit``, for one call of ``generate``.

    Attributes:
        fingerprint: Identifies what the model computes. None if it cannot go through ``jit``.
        eager: Whether the call is outside every JAX transform. Only then are sizes rounded up to
            buckets, prompts read in chunks, and buffers donated.
    """

    fingerprint: str | None
    eager: bool

    @classmethod
    def of(cls, request: Request) -> "Programs":
        model, context = request.model, request.context
        # Otherwise the state is left out, so that all of a session's turns share their programs.
        state = request.state if context is None and model.reads_context else None
        fingerprint = closures.fingerprint(_prefill_and_step, model, state, context)
        # Under jit even a constant becomes a tracer.
        eager = is_concrete((request, jax.device_put(np.int32(0))))
        return cls(fingerprint, eager and fingerprint is not None)

    def run(self, function: Callable[..., T], *arrays: PyTree, **static: Any) -> T:
        """Calls ``function``, whose keywords are static. An argument ``donated`` is consumed."""
        if self.fingerprint is None:
            return function(*arrays, **static)
        return self._jitted(function, arrays)(*arrays, **static)

    @contextlib.contextmanager
    def compiling(
        self, function: Callable[..., T], *arrays: PyTree, **static: Any
    ) -> Iterator[None]:
        """Compiles what ``run`` would on another core, while the ``with`` block runs."""
        with ThreadPoolExecutor(1) as pool:
            if self.eager:  # If compiling fails, then so will run.
                pool.submit(self._jitted(function, arrays).lower(*arrays, **static).compile)
            yield

    def _jitted(self, function: Callable[..., T], arrays: PyTree) -> Any:
        return _jitted(function, self, hash(jax.tree.structure(arrays)))


def bucket(steps: int, batch: int | None = None) -> int:
    """Rounds up to 32, 48, 64, 96, 128 and so on. With a small ``batch`` it starts higher."""
    if batch is not None:
        steps = max(steps, _FEWEST_SLOTS // max(batch, 1))
    power = max(1 << (steps - 1).bit_length(), _SMALLEST_BUCKET)
    return power if steps > 3 * power // 4 or power == _SMALLEST_BUCKET else 3 * power // 4


@functools.lru_cache(1024)
def _jitted(function: Callable[..., T], programs: Programs, structure: int) -> Any:
    """``structure`` keeps lookalike classes apart, as in ``compiling.jit``."""
    parameters = inspect.signature(function).parameters
    return jax.jit(
        # JAX identifies a function by its object, so each fingerprint needs a new one.
        functools.wraps(function)(lambda *arrays, **static: function(*arrays, **static)),
        static_argnames=[name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY],
        donate_argnames="donated" if programs.eager and "donated" in parameters else None,
    )


def _prefill_and_step(
    model: CausalLM, state: PyTree, context: Ragged | None
) -> tuple[PyTree, Array]:
    """Runs all of the model's code that generation does, on the smallest input.

    A ``state`` is given if it holds the context of an earlier turn.
    """
    batch, zeros = 1 if context is None else context.num_segments, jnp.zeros((1, 2), jnp.int32)
    tokens = assemble(zeros, zeros, jnp.ones(batch, bool))
    fresh = model.zero_state(batch, max_length=3)
    state = fresh if state is None else jax.tree.map(lambda leaf: leaf[:1], state)
    state, _ = model.features(tokens, initial_state=state, context=context)
    return jax.vmap(model.step)(state, jnp.zeros(batch, jnp.int32))
