"""A cell on the kernel, beside the same cell on the scan."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

import seqkit as sk
from tests.helpers import assert_within, lay_out, layout_ids, randomised


def batch(*shape, lengths=(7, 0, 3, 9, 1), dtype=np.float32, layout="scattered"):
    """Its padding holds NaN."""
    rng = np.random.default_rng(0)
    ids = layout_ids(layout, lengths, len(lengths), max(lengths) + 1)
    data = [rng.normal(size=(n, *shape)).astype(dtype) for n in lengths]
    return lay_out(data, ids, padding=np.nan)


def normal(*shape, seed=0):
    return randomised(jnp.zeros(shape), seed, shape[0] ** -0.5 if len(shape) > 1 else 0.5)


def results(make, weights, initial, x, kernel, read=slice(None), **options):
    """Every gradient and result, of a loss that reads some. ``make`` turns weights into a cell."""

    def loss(weights, initial, values):
        given = x.with_values(values)
        found = sk.dynamic_rnn(
            make(weights), given, initial_state=initial, kernel=kernel, **options
        )
        leaves = jax.tree.leaves((found[0], found[1].values))
        return sum(jnp.sin(1 + leaf.astype(jnp.float32)).sum() for leaf in leaves[read]), leaves

    gradient = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True, allow_int=True))
    found = gradient(weights, initial, x.values)
    return [leaf for leaf in jax.tree.leaves(found) if leaf.dtype != jax.dtypes.float0]


def assert_as_the_scan(make, weights, initial, x, share=2**-15, **options):
    got, want = (results(make, weights, initial, x, k, **options) for k in ("native", "scan"))
    chex.assert_trees_all_equal_shapes_and_dtypes(got, want)
    assert_within(got, want, share)
