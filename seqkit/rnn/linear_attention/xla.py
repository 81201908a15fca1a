"""``kernel="xla"``: the definition of ``linear_attention``, in chunks of matrix products."""

import jax
import jax.numpy as jnp

from seqkit._base.arrays import poison, select
from seqkit.rnn.backends import associative
from seqkit.rnn.linear_attention import chunks, decay
from seqkit.rnn.linear_attention.call import Call, Result, Steps


def declines(call: Call) -> None:
    return None


def run(call: Call) -> Result:
    steps: Steps = call.x.values
    if (heads := steps.values.shape[2]) != (key_heads := steps.keys.shape[2]):
        q, k = (jnp.repeat(a, heads // key_heads, axis=2) for a in steps[:2])
        call = call._replace(x=call.x.with_values(steps._replace(queries=q, keys=k)))
    return chunks.run(call) if steps.cut is None else _in_episodes(call)


def _in_episodes(call: Call) -> Result:
    """Episodes share chunks, so what is not finite is taken out, and put back in its own."""
    x, initial, reset_to, options = call
    steps, cut = x.values._replace(cut=None), x.values.cut
    if steps.log_decay is not None:
        steps = steps._replace(log_decay=jnp.maximum(steps.log_decay, decay.FLOOR))
    sound = jnp.stack([jnp.isfinite(a).all(axis=(2, 3)) for a in jax.tree.leaves(steps)]).all(0)
    began = jax.tree.map(lambda s: jnp.isfinite(s).all(axis=(1, 2, 3)), (initial, reset_to))
    marks = jax.tree.map(
        lambda fine: jnp.where(fine, 0, jnp.nan).astype(jnp.float32), (sound, began)
    )
    spreading = x.with_values((jnp.ones_like(marks[0]), marks[0]))
    reset, done = (None, cut) if options.reverse else (cut, None)
    lost = associative.recur(spreading, marks[1][0], reset, done, options.reverse, marks[1][1])

    cut = jnp.broadcast_to(cut[..., None, None], (*steps.keys.shape[:-1], 1))
    x = x.with_values(select(sound, steps)._replace(cut=cut))
    initial, reset_to = jax.tree.map(select, began, (initial, reset_to))
    finals, y = chunks.run(Call(x, initial, reset_to, options))
    return poison(jnp.isnan(lost[0]), finals), poison(jnp.isnan(lost[1]), y)
