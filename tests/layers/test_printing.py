import jax.numpy as jnp

import seqkit as sk
from tests.layers.models import KEY


def test_a_model_folds_repeated_blocks_and_ends_with_its_number_of_parameters():
    norm, linear = sk.RMSNorm.init(32), sk.Linear.init(KEY, 32, 32, bias=False)
    body = sk.Sequential([*[sk.Residual([linear]), norm, norm] * 3, linear])
    model = sk.CausalLM(jnp.zeros((10, 32)), body)
    lines = [line.strip() for line in repr(model).splitlines()]
    assert "3 × (" in lines
    assert "2 × RMSNorm(gain=float32[32], epsilon=1e-06)," in lines
    assert repr(model).count("Linear") == 2
    assert repr(model).count("parameters") == 1
    assert lines[-1] == f")  # {10 * 32 + 4 * 32 * 32 + 6 * 32:,} parameters"
    assert repr(sk.quantize(model)).splitlines()[-1] == lines[-1]


def test_blocks_that_differ_in_an_option_are_not_folded():
    assert "×" not in repr(sk.Sequential([sk.RMSNorm.init(2), sk.RMSNorm.init(2, epsilon=0.1)]))
