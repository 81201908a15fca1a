"""A causal depthwise convolution with a state, so that a sequence can run in chunks."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import flatten_slots, multiply_dtype, select, take, wide, widen
from seqkit.kernels.choice import Backends
from seqkit.ops.convolution.call import Call
from seqkit.ragged import Ragged, layout, mark_broken, require_ragged
from seqkit.ragged.flags import Episodes, Flags, episodes, read_flags
from seqkit.ragged.sharding import by_rows

BACKENDS = Backends("causal_conv", __name__)


@by_rows(flags=("reset", "done"))
def causal_conv(
    x: Ragged,
    kernel: ArrayLike,
    *,
    initial_state: ArrayLike | None = None,
    reset: Flags = None,
    done: Flags = None,
) -> tuple[Array, Ragged]:
    """A causal depthwise convolution along each sequence, with no bias.

    Args:
        x: Values ``[rows, time, channels]``.
        kernel: ``[window, channels]``, whose last row multiplies the current step.
        initial_state: The steps before each sequence, ``[num_segments, window - 1, channels]``,
            oldest first. Zeros by default.
        reset: Flags each episode's first step, as in ``dynamic_rnn``. No step sees a step of an
            earlier episode.
        done: Flags each episode's last step instead.

    Returns:
        The final states and the outputs. A state holds a sequence's last ``window - 1`` inputs, and
        continues it as ``initial_state``, even if the sequence was shorter than that.

    Examples:
        >>> kernel = jnp.array([[100.0], [10.0], [1.0]])
        >>> state, y = sk.causal_conv(sk.pack([[[1.0]]]), kernel)
        >>> _, y = sk.causal_conv(sk.pack([[[2.0], [3.0]]]), kernel, initial_state=state)
        >>> y.values.tolist()
        [[[12.0], [123.0]]]
    """
    require_ragged("x", x)
    values, kernel = checks.array("x.values", x.values), checks.array("kernel", kernel)
    checks.floats("x.values", values)
    if kernel.ndim != 2 or len(kernel) == 0 or values.shape[2:] != kernel.shape[1:]:
        raise ValueError(
            f"x.values has shape {values.shape} and kernel {kernel.shape}. "
            "Pass [rows, time, channels] and [window, channels]."
        )
    dtype, initial = multiply_dtype(values, kernel), None
    if initial_state is not None:
        like = jax.ShapeDtypeStruct((x.num_segments, len(kernel) - 1, kernel.shape[1]), dtype)
        axes = "[num_segments, window - 1, channels]"
        initial = checks.state("initial_state", initial_state, like, axes)
    reset, done, sources = read_flags(x, False, reset, done)
    state, y = convolve(x.with_values(values.astype(dtype)), kernel, initial, reset, done)
    return mark_broken((state, x.with_values(y)), *sources)


@compiling.jit
def convolve(
    x: Ragged,
    kernel: Array,
    initial: Array | None,
    reset: Array | None,
    done: Array | None,
    silu_bias: Array | None = None,
) -> tuple[Array, Array]:
    """``causal_conv`` for a layer, which has checked the arguments and read the flags.

    It returns the final states and the values of the outputs. With a ``silu_bias``, the outputs
    are ``silu(y + silu_bias)``, which the native kernel computes in the same pass.
    """
    dtype, history = x.values.dtype, len(kernel) - 1
    episode = episodes(x, reset, done)
    reach = episode.positions + jnp.where(episode.continuing, history, 0).astype(jnp.int32)
    call = Call(widen(x), kernel.astype(wide(dtype)), silu_bias, widen(initial), reach)
    return last_inputs(x, history, episode, initial), BACKENDS.run("auto", call).astype(dtype)


def last_inputs(x: Ragged, history: int, episode: Episodes, initial: Array | None) -> Array:
    """A convolution's final states: each episode's last ``history`` steps, oldest first."""
    last = layout.bounds(x.segment_ids, x.num_segments)[1][:, None]
    tail, steps = episode.tail[:, None], jnp.arange(history, dtype=jnp.int32)[None]
    recent = tail - history + steps >= 0
    slots = jnp.where(recent, last + 1 - history + steps, -1)
    state = take(flatten_slots(x.values), slots, distinct=True)
    if initial is not None and history:
        kept = jnp.take_along_axis(initial, (tail + steps)[..., None], axis=1, mode="clip")
        state = select(recent, state, select(episode.unbroken, kept))
    return state


def convolve_step(
    state: Array, x: Array, kernel: Array, bias: Array | None = None
) -> tuple[Array, Array]:
    """One step ``[channels]`` of one sequence, from a state ``[window - 1, channels]``.

    It returns the next state, and the output plus any ``bias``, in float32 or wider.
    """
    window, dtype = jnp.concatenate([state, x[None]]), wide(x.dtype)
    y = (widen(window) * kernel.astype(dtype)).sum(axis=0)
    return window[1:], y if bias is None else y + bias.astype(dtype)
