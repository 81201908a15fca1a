"""Taking and zipping batches, keys for each step, the operators, and a fill for each sequence."""

import jax
import jax.numpy as jnp

import seqkit as sk
from tests.contract.operations import KEY, SEGMENTS, WIDTH, Operation, weights


def there_and_back(rows):
    def run(_, x):
        ids = jnp.arange(x.num_segments, dtype=jnp.int32)
        return sk.take(sk.take(x, ids[::-1], **rows(x)), ids[::-1], time=x.values.shape[1])

    return Operation(run, lambda _, s, i: s)


def zipped(_, x):
    both = sk.zip({"a": x, "b": sk.reverse(x).to_row()})
    return sk.unzip(both.map(lambda step: (step["a"] * step["b"], step["b"])))


def noise(key):
    return jax.random.uniform(key, (WIDTH,), jnp.float32)


def noisy(_, x):
    return x.map(lambda step, key: step * noise(key).astype(step.dtype), sk.step_keys(KEY, x))


def plain_noisy(_, s, i):
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(KEY, i), jnp.arange(len(s)))
    return s * jax.vmap(noise)(keys).astype(s.dtype)


def compared(x):
    return ~((x > 0.5) | (x <= -1)) & (x != 0), abs(x) ** 1.5, x**2


OPERATIONS = {
    "take": there_and_back(lambda x: {}),
    "take_into_rows": there_and_back(lambda x: {"rows": 2, "time": x.segment_ids.size}),
    "zip": Operation(zipped, lambda _, s, i: (s * s[::-1], s[::-1])),
    "step_keys": Operation(noisy, plain_noisy),
    "operators": Operation(
        lambda _, x: sk.Ragged.map(compared(x)[0], jnp.where, *compared(x)[1:]),
        lambda _, s, i: jnp.where(*compared(s)),
    ),
    "shift_fill_each": Operation(
        lambda fill, x: sk.shift(x, steps=-1, fill=sk.expand(fill, x)),
        lambda fill, s, i: jnp.concatenate([s, fill[i][None]])[1:],
        weights(SEGMENTS, WIDTH),
    ),
}
VARIANTS = {"take": "take_into_rows", "operators": "function_map"}
VARIANTS |= {"shift_fill_each": "shift"}
