"""What Paddle's vectors, in ``tests/paddle``, leave out: the ``fc`` layer before an operator."""

import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, randomised


@pytest.mark.parametrize(("gates", "biases"), [(3, 6), (4, 14)])
def test_an_input_layer_folds_into_the_cell(gates, biases):
    shapes = [(2, 2 * gates), (1, biases), (5, 2 * gates), (2 * gates,), (5,)]
    weight, bias, kernel, shift, x = randomised([np.zeros(s, np.float32) for s in shapes])
    bare = sk.interop.from_paddle(weight, bias)
    whole = sk.interop.from_paddle(weight, bias, input_kernel=kernel, input_bias=shift)
    state = randomised(bare.zero_state())
    assert_close(whole(state, x), bare(state, x @ kernel + shift))


def test_wrong_shapes_are_named():
    with pytest.raises(ValueError, match=r"weight has shape \(2, 5\)"):
        sk.interop.from_paddle(np.ones((2, 5)))
    with pytest.raises(ValueError, match=r"Pass \[1, 8\] or \[1, 14\]"):
        sk.interop.from_paddle(np.ones((2, 8)), np.ones((1, 6)))
