"""How generation runs its programs, and the few sizes for which it compiles them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqkit._base import compiling
from seqkit._base.arrays import PyTree, is_concrete
from seqkit.decoding import closures
from seqkit.layers.language import CausalLM
from seqkit.ragged import Ragged, assemble

T = TypeVar("T")

_SMALLEST_BUCKET = 32
# A small batch gets this many steps in all, so that most of its calls share one bucket.
_FEWEST_SLOTS = 1024


class Programs(NamedTuple):
    """Runs functions of one model under ``jit``, for one call of ``generate``.

    Attributes:
        fingerprint: Identifies what the model computes. None if it cannot go through ``jit``.
        eager: Whether the call is outside every JAX transform. Only then are sizes rounded up to
            buckets, prompts read in chunks, and buffers donated.
    """

    fingerprint: str | None
    eager: bool

    @classmethod
    def of(cls, model: CausalLM, context: Ragged | None, *others: PyTree) -> "Programs":
        fingerprint = closures.fingerprint(_prefill_and_step, model, context)
        # Under jit even a constant becomes a tracer.
        eager = is_concrete((model, context, others, jax.device_put(np.int32(0))))
        return cls(fingerprint, eager and fingerprint is not None)

    def run(self, function: Callable[..., T], *arrays: PyTree, **static: Any) -> T:
        """Calls ``function``, whose keywords are static. An argument ``donated`` is consumed."""
        if self.fingerprint is None:
            return function(*arrays, **static)
        return _compiled(function, self.fingerprint, self.eager)(*arrays, **static)


def bucket(steps: int, batch: int | None = None) -> int:
    """Rounds up to 32, 48, 64, 96, 128 and so on. With a small ``batch`` it starts higher."""
    if batch is not None:
        steps = max(steps, _FEWEST_SLOTS // max(batch, 1))
    power = max(1 << (steps - 1).bit_length(), _SMALLEST_BUCKET)
    return power if steps > 3 * power // 4 or power == _SMALLEST_BUCKET else 3 * power // 4


@functools.lru_cache(256)
def _compiled(function: Callable[..., T], fingerprint: str, donate: bool) -> Callable[..., T]:
    parameters = inspect.signature(function).parameters
    return compiling.jit(
        # JAX identifies a function by its object, so each fingerprint needs a new one.
        functools.wraps(function)(lambda *arrays, **static: function(*arrays, **static)),
        static_argnames=[name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY],
        donate_argnames="donated" if donate and "donated" in parameters else None,
    )


def _prefill_and_step(model: CausalLM, context: Ragged | None) -> tuple[PyTree, Array]:
    """Runs all of the model's code that generation does, on the smallest input."""
    batch, zeros = 1 if context is None else context.num_segments, jnp.zeros((1, 2), jnp.int32)
    tokens = assemble(zeros, zeros, jnp.ones(batch, bool))
    state = model.zero_state(batch, max_length=3)
    state, _ = model.features(tokens, initial_state=state, context=context)
    return jax.vmap(model.step)(state, jnp.zeros(batch, jnp.int32))
