"""``kernel="xla"``: the definition of ``linear_attention``, in plain JAX on any device."""

import jax
import jax.numpy as jnp

from seqkit._base.arrays import mark_invalid, select
from seqkit.rnn.backends import associative
from seqkit.rnn.linear_attention import chunks, decay
from seqkit.rnn.linear_attention.call import Call, Result


def declines(call: Call) -> None:
    return None


def run(call: Call) -> Result:
    return chunks.run(call) if call.x.values.cut is None else _in_episodes(call)


def _in_episodes(call: Call) -> Result:
    """Keeps a NaN or an infinity within its episode, although episodes share chunks.

    Steps and states that are not finite are replaced with zeros. A scalar recurrence finds the
    results that they would have reached, and those are set to NaN.
    """
    x, initial, reset_to, options = call
    steps, cut = x.values._replace(cut=None), x.values.cut
    if steps.log_decay is not None:
        steps = steps._replace(log_decay=jnp.maximum(steps.log_decay, decay.FLOOR))
    leaves = jax.tree.leaves(steps)
    finite_steps = jnp.stack([jnp.isfinite(a).all(axis=(2, 3)) for a in leaves]).all(0)
    finite_states = jax.tree.map(lambda s: jnp.isfinite(s).all(axis=(1, 2, 3)), (initial, reset_to))
    step_marks, (initial_marks, reset_marks) = jax.tree.map(
        lambda finite: jnp.where(finite, 0, jnp.nan).astype(jnp.float32),
        (finite_steps, finite_states),
    )
    marks = x.with_values((jnp.ones_like(step_marks), step_marks))
    reset, done = (None, cut) if options.reverse else (cut, None)
    reached = associative.recur(marks, initial_marks, reset, done, options.reverse, reset_marks)

    x = x.with_values(select(finite_steps, steps)._replace(cut=cut))
    initial, reset_to = jax.tree.map(select, finite_states, (initial, reset_to))
    finals, y = chunks.run(Call(x, initial, reset_to, options))
    return mark_invalid(jnp.isnan(reached[0]), finals), mark_invalid(jnp.isnan(reached[1]), y)
