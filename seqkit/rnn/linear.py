"""Recurrences that are linear in their state, and so can run in parallel over time."""

from typing import Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks
from seqkit._base.arrays import align, common_dtype, wide
from seqkit.kernels.choice import Backends
from seqkit.ragged import Ragged, laid_out_like, mark_broken, require_ragged
from seqkit.ragged.flags import Flags, read_flags
from seqkit.ragged.sharding import by_rows
from seqkit.rnn import backends
from seqkit.rnn.backends.call import Call, Options
from seqkit.rnn.cells.mingru import Affine

BACKENDS = Backends("linear_recurrence", backends.__name__, ("native", "associative", "scan"))


@by_rows(flags=("reset", "done"))
def linear_recurrence(
    a: Ragged | ArrayLike,
    b: Ragged,
    *,
    initial_state: ArrayLike | None = None,
    reverse: bool = False,
    reset: Flags = None,
    done: Flags = None,
    reset_to: ArrayLike | None = None,
    kernel: Literal["auto", "native", "associative", "scan"] = "auto",
) -> tuple[Array, Ragged]:
    """Computes ``h = a[t] * h + b[t]`` along every sequence, in real or complex numbers.

    The options and the results are as in ``dynamic_rnn``, and the final state is float32 or wider.
    With ``reverse``, flags mark the same episodes as without it: nothing flows back into a step
    that is ``done``.

    Args:
        a: Sequences with the lengths of ``b``, or one value for every step, such as a number. A
            step may be a scalar, or have axes of size 1.
        b: ``[rows, time, ...]``. The outputs are laid out like it.
        kernel: The back end. On a CPU "auto" goes step by step, in C++ ("native") or with
            ``lax.scan`` ("scan"). On an accelerator it is a parallel scan ("associative"). That
            multiplies consecutive values of ``a``, so their products must stay finite, as they do
            for decays.

    Examples:
        >>> rewards = sk.pack([[1.0, 0.0, 4.0, 2.0]])
        >>> _, returns = sk.linear_recurrence(0.5, rewards, reverse=True, done=[[0, 0, 1, 0]])
        >>> returns.values.tolist()
        [[2.0, 2.0, 4.0, 2.0]]
    """
    require_ragged("b", b)
    checks.choice("kernel", kernel, ("auto", *BACKENDS.names))
    values = checks.array("b.values", b.values)
    if isinstance(a, Ragged):
        a = laid_out_like("a", a, "b", b)
        decay = checks.array("a.values", a.values)
    else:
        decay, a = jnp.asarray(checks.arrays("a", a)), b
        decay = jnp.broadcast_to(decay, values.shape[:2] + decay.shape)
    decay = align(decay, values) if decay.ndim == 2 else decay
    if decay.ndim != values.ndim or any(
        n not in (1, m) for n, m in zip(decay.shape, values.shape, strict=True)
    ):
        raise ValueError(f"a has steps {decay.shape[2:]}. Pass scalars, or b's {values.shape[2:]}.")
    reset, done, sources = read_flags(b, reverse, reset, done)
    states = {"initial_state": initial_state, "reset_to": reset_to}
    given = {name: checks.arrays(name, s) for name, s in states.items() if s is not None}
    dtype = common_dtype(decay, values, 1j if any(map(jnp.iscomplexobj, given.values())) else 1.0)
    like = jnp.zeros((b.num_segments, *values.shape[2:]), wide(dtype))
    initial, restart = (checks.state(n, given[n], like) if n in given else None for n in states)
    x = b.with_values((decay.astype(like.dtype), values.astype(like.dtype)))
    if reset is None and done is None:
        restart = None
    options = Options(kernel, reverse=bool(reverse))
    call = Call(Affine(values.shape[2:]), x, initial, reset, done, None, options, restart)
    finals, steps = BACKENDS.run(kernel, call)
    return mark_broken((finals, b.with_values(steps.astype(dtype))), a, *sources)
