"""Models that leave Python. The contract suite exports each operation."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, lists, randomised

KEY = jax.random.key(0)
RNN = randomised(sk.StackedRNN.init(KEY, 8, 8, num_layers=2))
TABLE, HEAD = randomised((jnp.zeros((9, 8)), sk.OutputHead.init(KEY, 8, 9)))


def ints(shape, scope=None):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), jnp.int32)


def test_a_process_that_never_imports_seqkit_runs_an_exported_model(tmp_path):
    @jax.jit
    def model(tokens, lengths):
        _, y = RNN(sk.lookup(TABLE, sk.Ragged.from_padded(tokens, lengths)))
        return HEAD.top_k(sk.pool(y, "mean"), 2)[0]

    scope = jax.export.SymbolicScope()
    exported = jax.export.export(model)(ints("rows, time", scope), ints("rows", scope))
    (tmp_path / "model").write_bytes(exported.serialize())
    program = """
import pathlib, sys, jax, numpy as np
model = jax.export.deserialize(bytearray(pathlib.Path("model").read_bytes()))
np.save("found.npy", model.call(np.int32([[1, 2, 3], [4, 0, 0]]), np.int32([3, 1])))
assert "seqkit" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    want = model(np.int32([[1, 2, 3], [4, 0, 0]]), np.int32([3, 1]))
    assert_close(np.load(tmp_path / "found.npy"), want, 1e-3)


def test_the_other_constructors_take_symbolic_sizes():
    scope, values = jax.export.SymbolicScope(), np.int32([[1, 2, 3], [4, 5, 0]])
    for make, shapes, arguments in [
        (lambda v, m: sk.Ragged.from_padded(v, mask=m), ("r, t", "r, t"), (values, values)),
        (sk.Ragged.from_padded, ("r, t",), (values,)),
        (
            lambda v, i: sk.Ragged.from_packed(v, i, max_per_row=2),
            ("r, t", "r, t"),
            (values, np.int32([[1, 2, 2], [1, 1, 0]])),
        ),
        (sk.Ragged.from_offsets, ("t", "n + 1"), (values[0], np.int32([0, 1, 1, 3]))),
    ]:
        exported = jax.export.export(jax.jit(make))(*(ints(shape, scope) for shape in shapes))
        assert lists(exported.call(*arguments)) == lists(jax.jit(make)(*arguments))


@pytest.mark.variants(1)
@pytest.mark.parametrize(
    "search",
    [
        sk.greedy_decode,
        lambda *a, **k: sk.beam_search(*a, **k, beam_size=2),
        lambda *a, **k: sk.sample_decode(*a, **k, key=KEY, top_p=0.9),
    ],
)
def test_decoding_with_a_symbolic_batch(search):
    @jax.jit
    def generate(start):
        def step(state, token):
            state, y = RNN.step(state, TABLE[token])
            return state, HEAD.logits(y)

        return search(
            step, RNN.zero_state(start.shape[0]), start, max_length=4, end=0, with_state=True
        )

    exported = jax.export.deserialize(jax.export.export(generate)(ints("batch")).serialize())
    assert_close(exported.call(jnp.arange(3)), generate(jnp.arange(3)))


def test_a_cell_with_a_function_for_an_option_is_named():
    cell = sk.GRU.init(KEY, 1, 1, activation=jnp.sin)
    with pytest.raises(TypeError, match=r"A GRU that holds.*Close over the layer"):
        jax.export.export(jax.jit(lambda cell: cell.bias))(cell).serialize()
