"""Our layers pass ``check_layer``, and a layer with a fault is told which promise it broke."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.layers import models
from tests.layers.models import attention, batch

LAYERS = {
    "attention": attention(key_heads=1, qk_norm=True, gated=True, bias=True),
    "window": attention(window=3, rope=None),
    "stacked": models.RNN,
    "mamba": models.MAMBA,
    "short_conv": models.SHORT_CONV,
    "mamba2": models.MAMBA2,
    "deltanet": models.DELTANET,
    "mlp": models.MLP,
    "norm": sk.RMSNorm.init(models.WIDTH),
    "stepwise": sk.Stepwise(jax.tree_util.Partial(lambda w, x: w * x / jnp.linalg.norm(x), 2.0)),
    "nested": models.SMALL,
    "scanned": sk.Sequential([models.block(attention(window=2))] * 2, scan=True, remat=True),
}
QUICK = ("window", "stepwise")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.exhaustive) for n in LAYERS]
)
def test_our_layers_keep_the_promises(name):
    sk.check_layer(
        LAYERS[name], batch([70 if name in ("attention", "mamba", "mamba2", "deltanet") else 9])
    )


@pytest.mark.exhaustive
def test_a_language_model_and_half_precision():
    sk.check_layer(sk.CausalLM(jnp.eye(5, models.WIDTH), models.RNN), sk.pack([[0, 1, 2, 3, 4]]))
    sk.check_layer(models.block(attention()), batch(dtype=jnp.bfloat16))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Total:
    """A user's running sum, with a fault of choice."""

    gain: jax.Array
    fault: str = dataclasses.field(metadata={"static": True})

    def zero_state(self, *batch, dtype=None, max_length=None):
        return jnp.zeros(batch)

    def step(self, state, x):
        if self.fault == "step":
            state = 0.99 * state
        gain = jax.lax.stop_gradient(self.gain) if self.fault == "gradient" else self.gain
        return (state + gain * x,) * 2

    def __call__(self, x, *, initial_state=None, reset=None, done=None, key=None):
        real = x.mask.astype(x.values.dtype)
        start = None if self.fault == "state" else initial_state
        flags = {"reset": reset, "done": None if self.fault == "done" else done}
        scaled = x.with_values(self.gain * x.values) if self.fault == "padding" else x * self.gain
        state, y = sk.linear_recurrence(1.0, scaled, initial_state=start, **flags)
        changed = {
            "rows": lambda: real * jnp.cumsum(jnp.where(x.mask, scaled.values, 0), axis=1),
            "zeros": lambda: y.values + 1 - real,
            "leak": lambda: jnp.where(x.mask, y.values + 0 * jnp.roll(y.values, 1, axis=1), 0),
        }
        return state, y.with_values(changed.get(self.fault, lambda: y.values)())


def check(fault):
    sk.check_layer(Total(jnp.float32(0.5), fault), sk.pack([np.float32([1, -2, 4])]))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("rows", "Layout does not matter: but packed and not alone, the outputs are off"),
        ("padding", "Padding is inert.*the weight gradients.gain"),
        ("zeros", "Padding is inert.*not zero"),
        ("leak", "Sequences are isolated"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("state", "step by step agree: but in pieces"),
                ("step", "step by step agree: but by steps, the outputs"),
                ("gradient", "step by step agree: but by steps, the weight gradients"),
                ("done", "A flag starts an episode afresh: but with done"),
            ]
        ),
    ],
)
def test_a_fault_is_named(fault, message):
    with pytest.raises(AssertionError, match=message):
        check(fault)


@pytest.mark.exhaustive
def test_the_same_layer_without_a_fault_passes():
    check("none")
