"""Flax cells that draw random numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, flax_nnx

nnx = flax_nnx()
linen = pytest.importorskip("flax.linen")

KEY, DATA = jax.random.key(0), [np.ones((n, 64), np.float32) for n in (3, 2)]


class Dropping(nnx.Module):
    def __init__(self):
        self.gain, self.dropout = nnx.Param(jnp.ones(())), nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, h, x):
        return h, self.gain[...] * self.dropout(x)


class LinenDropping(linen.Module):
    @linen.compact
    def __call__(self, h, x):
        return h, linen.Dropout(0.5, deterministic=False)(x)


def draws(cell, rows=2, **options):
    _, y = sk.dynamic_rnn(cell, sk.pack(DATA, rows=rows), initial_state=0.0, **options)
    return y.to_padded(3)[0].reshape(6, 64)[:5]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "make", [Dropping, lambda: LinenDropping().bind({}, rngs={"dropout": KEY})]
)
def test_every_step_sequence_and_call_draws_afresh_in_any_layout(make):
    cell = make()
    first, second = draws(cell), draws(cell)
    assert len(np.unique(np.concatenate([first, second]), axis=0)) == 10
    assert np.unique(first).tolist() == [0, 2]
    assert_close(draws(make(), rows=1), first, 0)
    assert_close(draws(cell, key=KEY), draws(cell, key=KEY), 0)


def test_under_transforms():
    cell = Dropping()
    step = nnx.jit(nnx.value_and_grad(lambda cell: draws(cell).sum()))
    (first, grads), (second, _) = step(cell), step(cell)
    assert grads["gain"][...] == first != second
    with pytest.raises(ValueError, match=r"nnx\.jit, or give dynamic_rnn a key"):
        jax.jit(lambda: draws(cell))()
    assert_close(jax.jit(lambda key: draws(cell, key=key))(KEY), draws(cell, key=KEY), 0)
    cell.eval()
    assert (jax.jit(lambda: draws(cell))() == 1).all()


def test_a_change_to_other_variables_is_refused_and_not_lost():
    class Counting(Dropping):
        def __call__(self, h, x):
            self.gain[...] += 1
            return super().__call__(h, x)

    with pytest.raises(ValueError, match="changes its own variables"):
        draws(Counting())
