"""``linear_attention``: the entry points, and the list of back ends."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqkit._base import checks, compiling
from seqkit._base.arrays import common_dtype, select, take, wide
from seqkit.kernels.choice import KERNELS, Backends, Kernel
from seqkit.ragged import Ragged, laid_out_like, layout, mark_broken, require_ragged
from seqkit.ragged.flags import Flags, read_flags
from seqkit.ragged.sharding import by_rows
from seqkit.rnn.linear_attention.call import Call, Options, Steps

BACKENDS = Backends("linear_attention", __name__)


@by_rows(flags=("reset", "done"))
def linear_attention(
    queries: Ragged,
    keys: Ragged,
    values: Ragged,
    *,
    log_decay: Ragged | None = None,
    beta: Ragged | None = None,
    initial_state: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    reverse: bool = False,
    reset: Flags = None,
    done: Flags = None,
    reset_to: ArrayLike | None = None,
    kernel: Kernel = "auto",
) -> tuple[Array, Ragged]:
    """Linear attention, gated or not, with or without the delta rule. Each head computes:

        S = exp(log_decay[t])[:, None] * S
        u = v[t] if beta is None else beta[t] * (v[t] - S.T @ k[t])
        S = S + outer(k[t], u)
        y[t] = scale * S.T @ q[t]

    This covers Mamba-2, RetNet, gated linear attention and (gated) DeltaNet. All batches must have
    the same sequence lengths, but their layouts may differ.

    Args:
        queries: ``[rows, time, heads, K]``. The outputs are laid out like them. They may have
            fewer heads than the values, as in grouped-query attention: consecutive value heads
            then share one.
        keys: Shaped like ``queries``. The delta rule is stable while ``beta * |k| ** 2`` is at
            most 2.
        values: ``[rows, time, heads, V]``.
        log_decay: ``[rows, time, heads]``, or ``[rows, time, heads, K]`` for a decay by channel.
            It may be as low as ``-inf``.
        beta: ``[rows, time, heads]``, the writing strength. Passing it turns the delta rule on.
        initial_state: ``[num_segments, heads, K, V]``, or a scalar. Zeros by default.
        scale: Multiplies the outputs. By default ``K ** -0.5``.
        reverse: Runs each sequence from its end. Outputs stay aligned with their inputs.
        reset: Flags each episode's first step, as in ``linear_recurrence``.
        done: Flags each episode's last step instead.
        reset_to: The state that an episode starts from after a flag, shaped like
            ``initial_state``. Zeros by default.
        kernel: "xla" is the chunkwise form in plain JAX, for any device. "native" is C++ for a
            CPU, which "auto" takes if it can.

    Returns:
        The final states, in float32 or wider, and the outputs ``[rows, time, heads, V]``.

    Examples:
        >>> x = sk.pack([np.ones((3, 1, 1)), np.ones((1, 1, 1))], rows=1)
        >>> state, y = sk.linear_attention(x, x, x)
        >>> state.ravel().tolist(), y.values.ravel().tolist()
        ([3.0, 1.0], [1.0, 2.0, 3.0, 1.0])
    """
    require_ragged("queries", queries)
    checks.choice("kernel", kernel, KERNELS)
    gates = {n: x for n, x in (("log_decay", log_decay), ("beta", beta)) if x is not None}
    given = {"queries": queries, "keys": keys, "values": values, **gates}
    batches = {name: laid_out_like(name, x, "queries", queries) for name, x in given.items()}
    steps = _checked(
        {name: checks.array(f"{name}.values", x.values) for name, x in batches.items()}
    )
    reset, done, sources = read_flags(queries, reverse, reset, done)
    heads, width = steps.values.shape[2], steps.keys.shape[3]
    shape = queries.num_segments, heads, width, steps.values.shape[-1]
    like = jax.ShapeDtypeStruct(shape, wide(common_dtype(*steps[:3])))
    initial, restart = (
        None if state is None else checks.state(name, state, like, "[num_segments, heads, K, V]")
        for name, state in (("initial_state", initial_state), ("reset_to", reset_to))
    )
    scale = max(width, 1) ** -0.5 if scale is None else scale
    x = queries.with_values(steps)
    results = _run(x, initial, scale, reset, done, restart, bool(reverse), kernel)
    return mark_broken((results[0], queries.with_values(results[1])), *sources, *batches.values())


def linear_attention_step(
    state: Array,
    queries: Array,
    keys: Array,
    values: Array,
    log_decay: Array,
    beta: Array | None = None,
) -> tuple[Array, Array]:
    """One step of one sequence, for a layer: the next state ``[heads, K, V]``, and the output.

    The arguments are those of ``linear_attention`` without ``[rows, time]``, in the state's dtype,
    with one ``log_decay`` for each head and a ``scale`` of 1.
    """
    q, k = (jnp.repeat(a, len(values) // len(a), axis=0)[..., None] for a in (queries, keys))
    state = jnp.exp(log_decay)[:, None, None] * state
    if beta is not None:
        values = beta[:, None] * (values - (k * state).sum(axis=1))
    state = state + k * values[:, None]
    return state, (q * state).sum(axis=1)


def _checked(arrays: dict[str, Array]) -> Steps:
    q, k, v = arrays["queries"], arrays["keys"], arrays["values"]
    for name, array in arrays.items():
        checks.floats(f"{name}.values", array)
        checks.castable(f"{name}.values", array, jnp.float32)
    heads_fit = q.ndim == v.ndim == 4 and (q.shape[2] == v.shape[2] or _divides(q, v))
    if not heads_fit or k.shape != q.shape:
        raise ValueError(
            f"queries, keys and values have steps {q.shape[2:]}, {k.shape[2:]} and {v.shape[2:]}. "
            "Pass [heads, K], [heads, K] and [heads, V], with an axis of 1 for a single head. "
            "The values' heads may be a multiple of the queries' and keys' heads."
        )
    log_decay, beta = arrays.get("log_decay"), arrays.get("beta")
    if beta is not None:
        checks.shape("beta.values", beta, v.shape[:-1], "[rows, time, heads]")
        beta = beta[..., None]
    if log_decay is not None and log_decay.shape != (*v.shape[:-1], q.shape[-1]):
        axes = "[rows, time, heads, K] or [rows, time, heads]"
        checks.shape("log_decay.values", log_decay, v.shape[:-1], axes)
        log_decay = log_decay[..., None]
    return Steps(q, k, v, log_decay, beta)


def _divides(few: Array, many: Array) -> bool:
    return 0 < few.shape[2] < many.shape[2] and many.shape[2] % few.shape[2] == 0


@functools.partial(compiling.jit, static_argnames=("reverse", "kernel"))
def _run(
    x: Ragged,
    initial: Array | None,
    scale: ArrayLike,
    reset: Array | None,
    done: Array | None,
    reset_to: Array | None,
    reverse: bool,
    kernel: Kernel,
) -> tuple[Array, Array]:
    dtype = common_dtype(*x.values[:3])
    steps = jax.tree.map(lambda leaf: leaf.astype(wide(dtype)), x.values)
    # In the direction of the scan, one flag resets the state before its step, and the other after.
    before, after = (done, reset) if reverse else (reset, done)
    if after is not None:
        firsts = (layout.ends if reverse else layout.starts)(x.segment_ids)
        before = jnp.roll(after, -1 if reverse else 1, axis=1) & ~firsts
    # States enter products too, and can overflow float16 even if no output does.
    options = Options(kernel, reverse, wide(dtype) if dtype == jnp.float16 else dtype)
    restart = None if before is None else reset_to
    call = Call(x.with_values(steps._replace(cut=before)), initial, restart, options)
    finals, y = BACKENDS.run(kernel, call)
    if after is not None:
        last = layout.bounds(x.segment_ids, x.num_segments)[0 if reverse else 1]
        finals = select(~take(after.ravel(), last), finals, reset_to)
    return finals, (y * jnp.asarray(scale, y.dtype)).astype(dtype)
