import dataclasses
import errno
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import seqkit as sk
from seqkit.checkpoint import manifests, storage
from tests.helpers import assert_close, randomised

KEY = jax.random.key(0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Own(sk.Cell):
    bias: jax.Array
    leak: float = dataclasses.field(default=0.5, metadata={"static": True})

    def step(self, state, projected):
        return self.leak * state + self.bias, state


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    tree = {"cell": randomised(sk.GRU.init(KEY, 3, 2)), "own": Own(jnp.ones(2))}
    sk.save(path, tree, metadata={"words": ["a", "é"]})
    return path, tree


@pytest.fixture
def copy(original, tmp_path):
    return Path(shutil.copytree(original[0], tmp_path / "copy"))


def test_everything_in_a_training_state_comes_back_as_it_was(tmp_path):
    def make(seed):
        rnn = sk.StackedRNN.init(KEY, 3, 2, activation=jax.nn.gelu, dtype=jnp.bfloat16)
        weights = randomised({"rnn": rnn, "own": Own(jnp.ones(2)), "none": jnp.ones((0, 3))}, seed)
        extras = jax.random.key(seed), seed, np.float64(seed / 3), None, sk.pack([[seed], []])
        return weights, optax.adam(0.1).init(weights), extras

    sk.save(tmp_path, make(1))
    got = sk.restore(tmp_path, make(2))
    assert jax.tree.structure(got) == jax.tree.structure(make(1))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(make(1)), strict=True):
        assert jnp.result_type(a) == jnp.result_type(b)
        assert (jnp.shape(a), bool(jnp.all(a == b))) == (jnp.shape(b), True)


def test_an_abstract_tree_an_item_a_sharding_and_the_metadata(original):
    path, tree = original
    saved = sk.Checkpoint(path)
    assert saved.metadata == {"words": ["a", "é"]}
    assert_close(saved.restore(jax.eval_shape(lambda: tree)), tree, 0)
    split = NamedSharding(Mesh(jax.devices("cpu")[:2], "data"), PartitionSpec("data"))
    own = saved.restore(jax.device_put(Own(jnp.zeros(2)), split), item="own")
    assert (own.bias.sharding, own.bias.tolist()) == (split, [1, 1])


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (lambda: sk.GRU.init(KEY, 3, 4), r"input_kernel was saved as float32\[3, 6\], not"),
        (lambda: sk.GRU.init(KEY, 3, 2, dtype=jnp.float16), r"not float16\[3, 6\]"),
        (lambda: sk.GRU.init(KEY, 3, 2, update="replace"), "update was saved as 'keep'"),
        (lambda: sk.GRU.init(KEY, 3, 2, reset_after=False), "checkpoint has .*recurrent_bias"),
        (lambda: sk.GRU.init(KEY, 3, 2, layer_norm=True), "like has .*layer_norm"),
    ],
)
def test_a_tree_that_does_not_fit_is_refused(original, like, message):
    with pytest.raises(sk.CheckpointError, match=message):
        sk.Checkpoint(original[0]).restore(jax.eval_shape(like), item="cell")


def test_python_numbers_come_back_through_eval_shape_and_into_arrays(tmp_path):
    tree = {"step": 3, "rate": 0.1, "done": True}
    sk.save(tmp_path, tree)
    assert sk.restore(tmp_path, jax.eval_shape(lambda: tree)) == tree
    assert_close(sk.restore(tmp_path, jax.tree.map(jnp.asarray, tree)), tree)
    with pytest.raises(sk.CheckpointError, match="was saved as float64"):
        sk.restore(tmp_path, jax.eval_shape(lambda: {**tree, "rate": 1}))


def test_paths_from_home_to_an_earlier_save_and_to_the_folder_above(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for number in (1, 2):
        sk.save("~/model", number, overwrite=True)
    assert [sk.restore(tmp_path / name, 0) for name in ("model", "model/save-1")] == [2, 1]
    with pytest.raises(sk.CheckpointError, match=r"Did you mean .*model\?"):
        sk.Checkpoint("~")


def test_a_users_own_options_are_checked_too(original):
    with pytest.raises(sk.CheckpointError, match=r"leak was saved as 0\.5, not 0\.9"):
        sk.Checkpoint(original[0]).restore(Own(jnp.ones(2), 0.9), item="own")


def test_nothing_is_overwritten_unasked_and_other_files_are_left_alone(copy):
    (copy / "save-notes").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        sk.save(copy, 1)
    for number in (2, 3):
        sk.save(copy, number, overwrite=True)
    assert sk.restore(copy, 0) == 3
    assert sorted(path.name for path in copy.glob("save*")) == ["save-2", "save-3", "save-notes"]


def test_of_writers_that_start_together_one_saves_and_the_rest_are_refused(tmp_path):
    with ThreadPoolExecutor() as pool:
        errors = [job.exception() for job in [pool.submit(sk.save, tmp_path, i) for i in range(4)]]
    assert sum(isinstance(error, FileExistsError) for error in errors) == 3
    assert sk.restore(tmp_path, 0) == errors.index(None)


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_still_takes_a_save(code, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(code, "No locks here")

    monkeypatch.setattr("fcntl.flock", refuse)
    sk.save(tmp_path, 1)
    assert sk.restore(tmp_path, 0) == 1


def test_a_reader_whose_save_is_pruned_under_it_takes_the_newest(tmp_path, monkeypatch):
    sk.save(tmp_path, 1)

    def overtaken(*arguments):
        monkeypatch.undo()
        for number in (2, 3):
            sk.save(tmp_path, number, overwrite=True)
        return storage.read(*arguments)

    monkeypatch.setattr(storage, "read", overtaken)
    assert sk.restore(tmp_path, 0) == 3


def test_what_cannot_be_saved_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(TypeError, match=r"tree\['name'\] is a str"):
        sk.save(tmp_path, {"name": "x"})
    with pytest.raises(TypeError, match="metadata is not JSON"):
        sk.save(tmp_path, 1, metadata={1, 2})
    with pytest.raises(TypeError, match="has the key 0, which JSON would turn into a string"):
        sk.save(tmp_path, 1, metadata=[{"labels": {0: "neg"}}])
    with pytest.raises(ValueError, match="is the URL"):
        sk.save("gs://bucket/model", 1)
    with pytest.raises(NotADirectoryError, match="is a file"):
        sk.save(__file__, 1)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: sk.save(tmp_path, x))(1)
    with pytest.raises(sk.CheckpointError, match="holds no checkpoint"):
        sk.Checkpoint(tmp_path)


# After a failed read, TensorStore's other reads report to an event loop that Orbax has closed.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("harm", ["remove", "halve", "flip"])
def test_harm_to_any_file_gives_a_clear_error_or_the_right_values(original, copy, harm):
    refused = 0
    for path in sorted(path for path in copy.rglob("[!.]*") if path.is_file()):
        data, middle = path.read_bytes(), path.stat().st_size // 2
        path.unlink()
        if harm != "remove":
            rest = b"" if harm == "halve" else bytes([data[middle] ^ 1]) + data[middle + 1 :]
            path.write_bytes(data[:middle] + rest)
        try:
            assert_close(sk.restore(copy, original[1]), original[1], 0)
        except sk.CheckpointError as error:
            refused += "is damaged" in str(error)
        path.write_bytes(data)
    assert refused >= 3


def test_a_newer_format_asks_for_an_upgrade(copy):
    path = copy / "save-1" / "manifest.json"
    newer = manifests.FORMAT_VERSION + 1
    path.write_text(json.dumps({"format_version": newer}))
    with pytest.raises(sk.CheckpointError, match=rf"format version {newer}.*Upgrade seqkit"):
        sk.Checkpoint(copy)
