"""Generation follows the values that a user's function reads, as a direct call does."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, compilations, lists


def counter(step):
    return sk.CausalLM(jnp.eye(6), sk.Stepwise(step))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Roll:
    """A user's class, which reads a value from outside."""

    def __call__(self, x):
        return jnp.roll(x, OUTSIDE["shift"])


OUTSIDE = {}


@pytest.mark.parametrize("kind", ["number", "array", "nested", "class"])
def test_generate_follows_a_value_that_changed(kind):
    def by_matrix(x):
        return x @ matrix

    matrix = np.zeros((6, 6), np.float32)
    model = counter(
        {
            "number": lambda x: jnp.roll(x, OUTSIDE["shift"]),
            "array": jax.tree_util.Partial(by_matrix),
            "nested": lambda x: jax.jit(lambda x: x @ matrix.copy())(x),
            "class": Roll(),
        }[kind]
    )
    for shift, want in [(1, [1, 2]), (2, [2, 4])]:
        OUTSIDE["shift"], matrix = shift, np.roll(np.eye(6, dtype=np.float32), shift, axis=1)
        assert lists(sk.generate(model, [[0]], max_length=2).tokens) == [want]
    with compilations() as seen:
        sk.generate(model, [[3]], max_length=2)
    assert seen == []


def test_the_prefill_follows_it_too():
    rnn = sk.StackedRNN.init(jax.random.key(0), 6, 6, cell=sk.MinGRU)
    model = sk.CausalLM(jnp.eye(6), sk.Sequential([sk.Stepwise(lambda x: scale * x), rnn]))
    prompt = sk.pack([[1, 2, 3]])
    for scale in (1.0, -9.0):  # noqa: B007  # The model reads it.
        want = jax.nn.log_softmax(model(prompt)[1].values[0, -1]).max()
        assert_close(sk.generate(model, prompt, max_length=1).scores[0], want)


def test_a_function_may_close_over_a_traced_value():
    def score(value):
        nonlocal scale
        scale = value
        return sk.generate(model, [[0]], max_length=1).scores[0]

    scale, model = None, counter(lambda x: scale * x)
    for value in (1.0, 2.0):
        assert_close(jax.grad(score)(value), np.float32(5 / (np.exp(value) + 5)))
