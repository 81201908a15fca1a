import contextlib

import jax
import numpy as np
import pytest

import seqkit as sk
from tests.contract.pretending import ACCELERATOR, patched
from tests.helpers import assert_close
from tests.layers.models import KEY, WIDTH, attention, batch

FORMS = {
    "auto": contextlib.nullcontext,
    "xla": sk.without_kernels,
    "accelerator": lambda: patched(ACCELERATOR),
}


def dense(layer, x, seen):
    q, k, v = (
        (x @ kernel).reshape(len(x), layer.heads, -1)
        for kernel in (layer.query_kernel, layer.key_kernel, layer.value_kernel)
    )
    return (
        jax.nn.dot_product_attention(q, k, v, mask=seen[None]).reshape(len(x), -1)
        @ layer.output_kernel
    )


@pytest.mark.variants(1)
@pytest.mark.parametrize(
    ("form", "window", "left", "right"),
    [
        ("auto", (3, 140), 3, 140),
        ("auto", None, 999, 999),
        ("xla", 5, 4, 4),
        ("accelerator", (2**40, 0), 999, 0),
    ],
)
def test_a_step_sees_its_window_within_its_episode_and_no_nan_beyond(form, window, left, right):
    layer, x = attention(causal=False, window=window, rope=None), batch([300, 0], rows=1)
    steps = np.arange(300)
    done = np.isin(steps, (5, 6, 200))
    episode, ahead = np.cumsum(done) - done, steps[None] - steps[:, None]
    seen = (episode[None] == episode[:, None]) & (-left <= ahead) & (ahead <= right)
    with FORMS[form]():
        run = jax.jit(lambda x: layer(x, done=done[None])[1].values[0])
        y, with_nan = run(x), run(x.with_values(np.where(steps[:, None] == 150, np.nan, x.values)))
    assert_close(y, dense(layer, x.values[0], seen))
    np.testing.assert_array_equal(np.isnan(with_nan).any(axis=1), seen[:, 150])


def test_it_cannot_stream_and_only_it_takes_a_window_with_two_sides():
    layer = attention(causal=False)
    with pytest.raises(ValueError, match=r"Attention looks ahead.*stepped.*causal=True"):
        layer.step(layer.zero_state(max_length=4), np.ones(WIDTH))
    with pytest.raises(ValueError, match=r"Attention looks ahead.*initial_state"):
        layer(batch(), initial_state=layer.zero_state(3, max_length=9))
    with pytest.raises(ValueError, match=r"\(left, right\) with causal=False"):
        sk.Attention.init(KEY, WIDTH, heads=1, window=(1, 1))
