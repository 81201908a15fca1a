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


@pytest.mark.exhaustive
def test_a_decoder_block_with_a_context():
    cross = models.slow(sk.CrossAttention.init, models.WIDTH, heads=2, key_heads=1, bias=True)
    sk.check_layer(models.block(cross), batch(), context=batch((4, 9)))
    with pytest.raises(ValueError, match="CrossAttention has no context"):
        sk.check_layer(cross, batch())
    with pytest.raises(ValueError, match="nothing in this MLP reads one"):
        sk.check_layer(models.MLP, batch(), context=batch())


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("attention", marks=pytest.mark.exhaustive),
        pytest.param("rnn", marks=pytest.mark.release),
        pytest.param("with_context", marks=pytest.mark.release),
    ],
)
def test_our_layers_that_look_ahead(name):
    layer, context = models.block(attention(causal=False)), None
    if name == "rnn":
        layer = sk.StackedRNN.init(models.KEY, models.WIDTH, 3, direction="bidirectional")
    if name == "with_context":
        cross = models.slow(sk.CrossAttention.init, models.WIDTH, heads=2)
        layer, context = sk.Sequential([layer, cross]), batch((4, 9))
    sk.check_layer(layer, batch(), context=context)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Next:
    """A user's layer that gives each step the next one, with a fault of choice."""

    fault: str = dataclasses.field(metadata={"static": True})

    looks_ahead = property(lambda self: self.fault != "undeclared")

    def zero_state(self, *batch, dtype=None, max_length=None):
        return ()

    def step(self, state, x):
        if self.fault != "step":
            raise ValueError("It looks ahead.")
        return state, x

    def __call__(self, x, *, initial_state=None, reset=None, done=None, key=None):
        if initial_state is not None and self.fault != "state":
            raise ValueError("It looks ahead.")
        if (reset is not None or done is not None) and self.fault != "flags":
            raise ValueError("It takes no flags.")
        return (), sk.shift(x, steps=-1)


@pytest.mark.variants(1)
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("undeclared", "No output depends on a later step, unless the layer has looks_ahead"),
        ("step", "cannot stream: but its step raises no ValueError"),
        ("state", "cannot stream: but an initial_state raises no ValueError"),
        ("flags", "A flag starts an episode afresh: but with reset"),
    ],
)
def test_a_fault_in_looking_ahead_is_named(fault, message):
    with pytest.raises(AssertionError, match=message):
        sk.check_layer(Next(fault), batch())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Conditioned:
    """A user's layer that adds the sum of the context to each step, with a fault of choice."""

    fault: str = dataclasses.field(metadata={"static": True})

    def zero_state(self, *batch, dtype=None, max_length=None):
        return jnp.zeros((*batch, models.WIDTH))

    def step(self, state, x):
        return state, x + state

    def __call__(self, x, *, initial_state=None, reset=None, done=None, key=None, context=None):
        total = initial_state
        if context is not None and self.fault == "rows":
            total = jnp.where(context.mask[..., None], context.values, 0).sum(axis=1)
        elif context is not None:
            total = sk.pool(context, "sum")
        return 0 * total if self.fault == "forgets" else total, x + sk.expand(total, x)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fault", "message"),
    [("rows", "Layout does not matter"), ("forgets", "step by step agree: but in pieces")],
)
def test_a_fault_in_reading_a_context_is_named(fault, message):
    with pytest.raises(AssertionError, match=message):
        sk.check_layer(Conditioned(fault), batch(), context=batch())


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
def test_the_same_layers_without_a_fault_pass():
    check("none")
    sk.check_layer(Next("none"), batch())
    sk.check_layer(Conditioned("none"), batch(), context=batch())
