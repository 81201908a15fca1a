"""Sharded arrays in one process. ``test_processes.py`` has several."""

import itertools
import json
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import seqkit as sk
from seqkit.checkpoint import checksums, manifests, shards
from tests.helpers import assert_close

TABLE = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


def mesh(kind=AxisType.Auto, shape=(2, 1)):
    return jax.make_mesh(shape, ("a", "b"), (kind, kind), devices=jax.devices("cpu")[:2])


def placed(array, *spec):
    return jax.device_put(array, NamedSharding(mesh(), P(*spec)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("sharded")
    sk.save(path, {"rows": placed(TABLE, "a"), "whole": TABLE}, metadata=7)
    return path


@pytest.mark.parametrize("dtype", [np.int8, jnp.bfloat16, np.complex128])
def test_the_checksum_of_any_cutting_is_zlibs_of_the_whole(dtype):
    array = (50 * np.random.default_rng(0).normal(size=(7, 3, 6))).astype(dtype)
    cuts = [[(0, size), (0, 1, size), (0, 2, size - 1, size)] for size in array.shape]
    for edges in itertools.product(*cuts):
        parts = [[slice(*p) for p in itertools.pairwise(sorted(set(each)))] for each in edges]
        terms = [checksums.term(array[at], at, array.shape) for at in itertools.product(*parts)]
        assert checksums.combined(terms, array.nbytes) == zlib.crc32(array.tobytes())


@pytest.mark.parametrize("spec", [("a",), (None, "a"), ("b", "a"), ()])
def test_either_array_restores_with_any_sharding(folder, spec):
    like = dict.fromkeys(("rows", "whole"), placed(0 * TABLE, *spec))
    for got in (sk.restore(folder, like), sk.Checkpoint(folder).restore(like)):
        assert_close(got, dict.fromkeys(like, TABLE), 0)
        assert {array.sharding for array in got.values()} == {like["rows"].sharding}


def test_shards_restore_onto_one_device_and_into_numpy(folder):
    got = sk.restore(folder, {"rows": jnp.zeros((6, 4)), "whole": 0 * TABLE})
    assert len(got["rows"].devices()) == 1
    assert_close(got, dict.fromkeys(got, TABLE), 0)
    assert_close(sk.Checkpoint(folder).arrays, {"['rows']": TABLE, "['whole']": TABLE}, 0)


def test_no_sharded_array_is_ever_whole(folder, tmp_path, monkeypatch):
    def refuse(array):
        raise AssertionError(f"{array.shape} was whole")

    tree = {"rows": placed(TABLE, None, "a"), "whole": placed(TABLE, "a")}
    with monkeypatch.context() as patch:
        patch.setattr(checksums, "crc32", refuse)  # Every whole array passes through it.
        sk.save(tmp_path, tree)
        got = [sk.Checkpoint(tmp_path).restore(tree), sk.restore(folder, tree)]
    assert_close(got, [tree, tree], 0)


def test_a_template_of_shapes_on_explicit_axes_with_keys_and_empty_arrays(tmp_path):
    def make(seed):
        keys = jax.random.split(jax.random.key(seed), 2)
        tree = keys, jnp.full((4, 2), seed, jnp.bfloat16), jnp.zeros((2, 0))
        return jax.sharding.reshard(tree, P("a"))

    with jax.set_mesh(mesh(AxisType.Explicit)):
        tree, like = make(3), jax.eval_shape(make, 0)
        sk.save(tmp_path, tree)
        got = sk.restore(tmp_path, like)
        assert list(map(jax.typeof, got)) == list(map(jax.typeof, tree))
        assert (got[0] == tree[0]).all()
    assert_close(got[1], tree[1], 0)


def test_a_shard_that_differs_from_its_checksum_is_refused(tmp_path, monkeypatch):
    write, wrong = shards.write, placed(np.where(TABLE[5, 1] == TABLE, 0, TABLE), "a")
    monkeypatch.setattr(shards, "write", lambda path, _: write(path, {"0": wrong}))
    sk.save(tmp_path, placed(TABLE, "a"))
    for like in (placed(TABLE, "a"), placed(TABLE, None, "a"), TABLE):
        with pytest.raises(sk.CheckpointError, match="fails its checksum"):
            sk.restore(tmp_path, like)


def test_a_template_that_cannot_be_filled_is_not_called_damage(tmp_path):
    def like(array):
        return jax.ShapeDtypeStruct(
            array.shape, array.dtype, sharding=NamedSharding(mesh(), P("a"))
        )

    tree = {"odd": TABLE[:3], "small": np.int64([1, 2]), "large": np.int64([1, 2**40])}
    sk.save(tmp_path, tree)
    with pytest.raises(ValueError, match=r"like\['odd'\] has shape \(3, 4\).*does not divide"):
        sk.restore(tmp_path, tree | {"odd": like(tree["odd"])})
    with pytest.raises(ValueError, match=r"\['large'\].*does not fit int32"):
        sk.restore(tmp_path, tree | {"large": like(tree["large"])})
    assert sk.restore(tmp_path, tree | {"small": like(tree["small"])})["small"].tolist() == [1, 2]


def test_sharding_changes_neither_the_format_nor_a_checksum(folder):
    manifest = json.loads((folder / "save-1" / "manifest.json").read_text())
    assert manifest["format_version"] == manifests.FORMAT_VERSION
    assert [entry["crc32"] for entry in manifest["body"]["arrays"]] == [zlib.crc32(TABLE)] * 2


def test_shards_of_a_save_that_has_since_been_pruned_are_not_taken_from_another(tmp_path):
    sk.save(tmp_path, placed(TABLE, "a"))
    saved = sk.Checkpoint(tmp_path)
    for _ in range(2):
        sk.save(tmp_path, 0 * TABLE, overwrite=True)
    with pytest.raises(sk.CheckpointError, match="save-1 has been removed"):
        saved.restore(TABLE)
