"""Pickles name public classes by their public paths, and the changelog's lines open older ones."""

import doctest
import inspect
import json
import pickle
import re
import sys
import typing
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import seqkit as sk
from seqkit._base.publishing import DEFINED_IN
from tests.helpers import assert_close
from tools import signatures

FIXTURES = Path(__file__).parent / "fixtures"


def open_old(name):
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text("utf-8")
    section = changelog.partition("### Opening an older pickle")[2]
    namespace = {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], namespace)
    with open(FIXTURES / name, "rb") as file:
        return namespace["OldUnpickler"](file).load()


def test_every_public_class_pickles_under_its_public_name():
    classes = {name: value for name, value in signatures.public() if inspect.isclass(value)}
    assert len(classes) > 40
    for name, kind in classes.items():
        package, _, short = name.replace("sk", "seqkit", 1).rpartition(".")
        stored = pickle.dumps(kind, protocol=0)  # This protocol writes the two names as text.
        assert stored.startswith(f"c{package}\n{short}\n".encode())
        assert pickle.loads(stored) is kind


def test_the_new_module_name_hides_neither_annotations_nor_doctests():
    assert typing.get_type_hints(sk.LSTM)["input_kernel"] is jax.Array
    found = doctest.DocTestFinder().find(sys.modules[DEFINED_IN[sk.Ragged]])
    assert {"Ragged", "map"} <= {test.name.rpartition(".")[2] for test in found if test.examples}


def test_a_pickle_from_the_first_release_opens():
    old = open_old("first_release.pickle")
    _, y = old["rnn"](old["x"], initial_state=old["state"])
    chex.assert_trees_all_close(y.values, old["y"], atol=1e-6)
    assert old["options"].hidden_dim == 5
    assert jax.tree.leaves(old["head"])[0].shape == (4, 2)


def test_a_pickle_of_what_has_moved_out_of_rnn_opens():
    old = open_old("second_release.pickle")
    for layer, state, want in old["layers"]:
        chex.assert_trees_all_close(layer(old["x"], initial_state=state)[1].values, want, atol=1e-6)
    assert (type(old["decoded"]), old["decoded"].last.tolist()) == (sk.Decoded, [3])
    assert type(old["choice"]) is sk.KernelChoice
    assert old["structure"] == jax.tree.structure(old["x"])


def test_a_pickled_residual_stack_opens_as_public_layers():
    params = open_old("second_release_lm.pickle").params
    assert type(params["rnn"]) is sk.Sequential
    _, y = params["rnn"](sk.lookup(params["embedding"], sk.pack([[2, 3, 4]])))
    expected = json.loads((FIXTURES / "format_1/expected.json").read_text())
    assert_close(y.values[0], np.array(expected["lm_mamba2"]["outputs"]))


@pytest.mark.exhaustive
def test_a_pickled_model_with_every_layer_opens_and_can_be_saved_again():
    old = pickle.loads(pickle.dumps(open_old("third_release.pickle")))
    assert_close(jax.jit(sk.CausalLM.loss)(old["model"], old["tokens"]), old["loss"])
    chex.assert_trees_all_equal(old["state"], old["model"].zero_state(2))
