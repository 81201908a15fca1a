"""Programs and pickles that name the modules of an earlier release."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import chex
import jax
import pytest

import seqkit as sk

FIXTURES = Path(__file__).parent / "fixtures"
# Each public name, after the module that defined it in some release.
HOMES = [line.split() for line in (FIXTURES / "homes.txt").read_text().splitlines()]


def test_every_public_name_is_still_in_its_old_module():
    assert len(HOMES) > 60
    for module, name in HOMES:
        owner = next(each for each in (sk, sk.interop, sk.recipes) if name in each.__all__)
        assert getattr(importlib.import_module(module), name) is getattr(owner, name)


@pytest.mark.variants(1)
@pytest.mark.parametrize(
    "program",
    [
        "from seqkit.rnn.lstm import LSTM",
        "import seqkit.recipes.tag; seqkit.recipes.tag.Tagger",
        "import seqkit; seqkit.ops.crf.crf_loss; seqkit.batching.batches",
    ],
)
def test_an_old_path_works_as_a_programs_first_import(program):
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_pickle_from_the_first_release_opens():
    old = pickle.loads((FIXTURES / "first_release.pickle").read_bytes())
    _, y = old["rnn"](old["x"], initial_state=old["state"])
    chex.assert_trees_all_close(y.values, old["y"], atol=1e-6)
    assert old["options"].hidden_dim == 5
    assert jax.tree.leaves(old["head"])[0].shape == (4, 2)


def test_a_pickle_of_what_has_moved_out_of_rnn_opens():
    old = pickle.loads((FIXTURES / "second_release.pickle").read_bytes())
    for layer, state, want in old["layers"]:
        chex.assert_trees_all_close(layer(old["x"], initial_state=state)[1].values, want, atol=1e-6)
    assert (type(old["decoded"]), old["decoded"].last.tolist()) == (sk.Decoded, [3])
    assert type(old["choice"]) is sk.KernelChoice
    assert old["structure"] == jax.tree.structure(old["x"])
