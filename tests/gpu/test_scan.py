"""The programs that users get on a GPU, against float64 on its host.

``python -m benchmarks.hardware --rehearse`` runs a few of them on a CPU, at toy sizes.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from benchmarks.setting import REHEARSING, size
from seqkit.recipes.training import loop
from tests import reference
from tests.contract.entries import OPERATIONS
from tests.contract.test_accelerator import assert_right
from tests.helpers import assert_close, randomised

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(jax.default_backend() != "gpu" and not REHEARSING, reason="needs a GPU"),
]

STEPS, HIDDEN = size((1024, 256), (9, 4))
# The error allowed in a gradient's norm. TF32 rounds the factors of a product as float16 does.
TOLERANCE = {"float32": 5e-3, "float16": 1e-2, "bfloat16": 5e-2, "full float32": 2e-5}


def real_size(kind, dtype):
    """A compiled gradient over 16 packed rows, its cell, and the sequences."""
    cell = kind.init(jax.random.key(0), HIDDEN, HIDDEN)
    lengths = [STEPS, 0, *np.random.default_rng(0).integers(1, STEPS // 2, 28)]
    data = [np.asarray(randomised(np.zeros((n, HIDDEN), np.float32), n)) for n in lengths]
    x = sk.pack(data, rows=16, time=STEPS)

    def loss(cell, x):
        _, y = sk.dynamic_rnn(cell, x.with_values(x.values.astype(dtype.split()[-1])))
        return jnp.sin(sk.pool(y.with_values(y.values.astype(jnp.float32)), "mean") + 1).sum()

    gradient = jax.jit(jax.value_and_grad(loss), compiler_options=sk.compiler_options())
    with jax.default_matmul_precision("float32" if dtype == "full float32" else None):
        return functools.partial(gradient.lower(cell, x).compile(), cell, x), cell, data


@pytest.mark.parametrize("dtype", size([*TOLERANCE], ["full float32"]))
@pytest.mark.parametrize("kind", size([sk.LSTM, sk.GRU], [sk.GRU]))
def test_a_layer_of_real_size_is_right_and_gives_the_same_bits_again(kind, dtype):
    run, cell, data = real_size(kind, dtype)
    got = jax.device_get(run())
    for _ in range(5):
        assert_close(run(), got, 0)

    def plain(cell, padded, lengths):
        step = functools.partial(reference.STEPS[kind], cell)
        y = jax.vmap(lambda xs: jax.lax.scan(step, cell.zero_state(), xs)[1])(padded)
        real = (jnp.arange(STEPS, dtype=float)[None] < lengths[:, None])[..., None]
        return jnp.sin(y.sum(1, where=real) / jnp.maximum(lengths, 1)[:, None] + 1).sum()

    padded = np.stack([np.pad(s, ((0, STEPS - len(s)), (0, 0))) for s in data])
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        exact = jax.tree.map(
            np.float64, (jax.device_get(cell), padded, np.array([*map(len, data)]))
        )
        want = jax.device_get(jax.jit(jax.value_and_grad(plain))(*exact))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.linalg.norm(np.asarray(a, np.float64) - b) <= TOLERANCE[dtype] * np.linalg.norm(b)


@pytest.mark.usefixtures("with_optax")
def test_a_deterministic_recipe_learns_and_resumes_to_the_same_bits(tmp_path, monkeypatch):
    rng, path = np.random.default_rng(0), tmp_path / "texts"
    for i, label in enumerate(["bad", "good"] * 200):  # Folders are read without xopen.
        (path / label).mkdir(parents=True, exist_ok=True)
        words = [*map(str, rng.integers(50, size=rng.integers(1, 20))), label]
        (path / label / f"{i}.txt").write_text(" ".join(words))
    sizes = {"hidden_dim": size(64, 8), "stacked_num": size(2, 1), "batch_size": 16, "epochs": 3}
    options = {"train": path, "test": path, "deterministic": True, "quiet": True, **sizes}
    train = functools.partial(sk.recipes.train, "sentiment", learning_rate=0.02, **options)
    whole = train()
    assert whole.metrics["test_accuracy"] > 0.9

    def stop_after_one_epoch(self, epoch, title, train=loop._Loop.train):
        if epoch == 2:
            raise KeyboardInterrupt
        return train(self, epoch, title)

    with monkeypatch.context() as patch:
        patch.setattr(loop._Loop, "train", stop_after_one_epoch)
        with pytest.raises(KeyboardInterrupt):
            train(out=tmp_path / "run")
    assert_close(train(out=tmp_path / "run", resume=True).params, whole.params, 0)


@pytest.mark.parametrize("name", size([n for n in OPERATIONS if OPERATIONS[n].plain], ["pool_max"]))
def test_every_operation(name):
    assert_right(name, sk.compiler_options(), 2 * TOLERANCE["float32"])


@pytest.mark.parametrize(
    "name", size([n for n in OPERATIONS if OPERATIONS[n].plain], ["lstm_scan"])
)
def test_every_operation_in_full_float32_is_as_exact_as_on_a_cpu(name):
    """Without TF32, a real fault has no rounding to hide behind."""
    with jax.default_matmul_precision("float32"):
        assert_right(name, sk.compiler_options())
