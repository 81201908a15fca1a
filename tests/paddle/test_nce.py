import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.paddle.cases import cases, verify

pytestmark = pytest.mark.core


def paddle_probs(attrs):
    """Paddle's own ``q``, whose log-uniform form does not sum to 1."""
    size = attrs["num_classes"]
    return {
        "uniform": np.full(size, 1 / size),
        "log_uniform": np.log1p(1 / np.arange(1, size + 1)) / np.log(size),
        "custom": attrs["custom_probs"],
    }[attrs["sampler"]]


@pytest.mark.variants(4)
@cases("nce")
def test_nce(case):
    attrs = case["attrs"]

    def nce(labels, bias, sample_weight, **layer):
        drawn = np.array(case["outputs"]["sample_labels"])[:, len(labels[0]) :]
        cost = sk.nce_loss(
            tuple(layer[name] for name in sorted(layer) if name.startswith("x")),
            labels,
            weights=tuple(layer[name] for name in sorted(layer) if name.startswith("weight")),
            bias=None if bias is None else bias[:, 0],
            noise=attrs["custom_neg_classes"] or drawn,
            noise_log_probs=np.log(paddle_probs(attrs)),
            score="sigmoid",
        )
        return {"cost": cost[:, None] * (1 if sample_weight is None else jnp.array(sample_weight))}

    verify(case, nce)
