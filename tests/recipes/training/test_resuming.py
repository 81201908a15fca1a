"""Stopping a run anywhere, going on with it, and never replacing one unasked."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

import seqkit as sk
from seqkit.recipes.cli import main
from tests.helpers import assert_close
from tests.recipes.conftest import FIXTURES

pytestmark = pytest.mark.usefixtures("saved", "with_optax")

LM = "lm --train text.txt --hidden-dim 4 --batch-size 2 --seq-len 8 --num-samples 8 --epochs 2"
on_two_devices = pytest.mark.skipif(jax.device_count() != 2, reason="it was saved on two devices")


def outcome(folder):
    """Everything that a run ends with, but its speed."""
    metrics = json.loads(Path(folder, "metrics.json").read_text())
    history = [[e["loss"], e["dev_perplexity"]] for e in metrics["history"]]
    return metrics["test_perplexity"], history, sk.Checkpoint(Path(folder, "checkpoint")).arrays


@pytest.mark.exhaustive
def test_from_whatever_a_kill_can_leave_a_run_resumes_to_the_same_bits(monkeypatch):
    """The folder is copied just before and after a save is named, and while an old one goes."""
    copies, rename, remove = [], Path.rename, shutil.rmtree

    def copy():
        copies.append(shutil.copytree("whole", f"killed{len(copies)}"))

    def renaming(path, target):
        if path.name != "save-unfinished":
            return rename(path, target)
        copy()
        return rename(path, target), copy()

    def removing(path, *args, **options):
        (path / "manifest.json").unlink()
        copy()
        remove(path, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", renaming)
        patch.setattr(shutil, "rmtree", removing)
        assert main([*LM.split(), "--out", "whole", "--save-every", "12"]) == 0
    assert len(copies) == 2 * 5 + 3
    # Before the first save; within epoch 1, the next save not yet named; in epoch 2; at the end.
    for folder in (copies[i] for i in (0, 4, 9, 12)):
        assert main([*LM.split(), "--out", folder, "--resume"]) == 0
        assert_close(outcome(folder), outcome("whole"), 0)


@pytest.mark.parametrize("recipe", ["sentiment", "tag"])
def test_a_stored_run_resumes_with_the_options_of_its_release(recipe):
    before = json.loads(Path(recipe, "metrics.json").read_text())
    result = sk.recipes.train(recipe, out=recipe, resume=True)
    assert result.history == before["history"]
    assert result.metrics["test_accuracy"] == before["test_accuracy"]


@pytest.mark.exhaustive
@on_two_devices
def test_a_stored_run_that_is_killed_while_saving_resumes_with_its_own_options():
    program = """
import os, signal, sys, jax, orbax.checkpoint as ocp
from seqkit.recipes.cli import main
ocp.PyTreeCheckpointHandler.finalize = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
sys.exit(main("lm --out lm --resume --quiet".split()))
"""
    killed = subprocess.run([sys.executable, "-c", program])
    assert killed.returncode == -signal.SIGKILL
    assert Path("lm/checkpoint/save-unfinished").exists()
    result = sk.recipes.train("lm", out="lm", resume=True)
    want = json.loads((FIXTURES / "format_1" / "expected.json").read_text())["lm"]
    assert result.metrics["test_perplexity"] == pytest.approx(want["test_perplexity"], rel=1e-3)
    assert [epoch["epoch"] for epoch in result.history] == [1, 2, 3]
    assert_close(sk.recipes.load("lm").params, result.params, 0)


@on_two_devices
@pytest.mark.exhaustive
def test_a_stored_run_of_the_residual_stack_resumes_on_the_public_layers():
    result = sk.recipes.train("lm", out="lm_mamba2", resume=True)
    want = json.loads((FIXTURES / "format_1" / "expected.json").read_text())["lm_mamba2"]
    assert result.metrics["test_perplexity"] == pytest.approx(want["test_perplexity"], rel=1e-3)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lm --out lm", "holds a run. Pass --resume to continue it, --overwrite"),
        ("lm --out lm --resume --hidden-dim 5", "trained with --hidden-dim 4, but now it is 5"),
        ("lm --out lm --resume --train reviews.csv", "trained on other data"),
        ("lm --out tag --resume", "holds a run of tag, not of lm"),
        ("lm --out lm --overwrite --train missing", "No such file"),
        ("lm --out lm --resume --overwrite", "Pass only one"),
        ("lm --resume", "needs the run's folder"),
        ("lm --out gs://bucket/lm", "--out is a URL"),
    ],
)
def test_a_refused_run_changes_nothing(arguments, message, capsys):
    before = contents()
    assert main(arguments.split()) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert contents() == before


def test_no_process_resumes_if_another_cannot_see_the_run(monkeypatch, capsys):
    monkeypatch.setattr("jax.process_count", lambda: 2)
    monkeypatch.setattr(multihost_utils, "process_allgather", lambda a: np.stack([a, [-1, -1]]))
    assert main(["lm", "--out", "lm", "--resume"]) == 1
    assert "lm: is not the same for every process" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["", "--resume", "--overwrite"])
def test_a_folder_is_taken_from_the_start_of_a_run_to_its_end(flags, monkeypatch, capsys):
    """The second run starts while the first is reading its data, and has saved nothing yet."""

    def read(*_):
        assert main([*LM.split(), "--out", "new", *flags.split()]) == 1
        raise KeyboardInterrupt

    monkeypatch.setattr("seqkit.recipes.tasks.lm.read_corpus", read)
    for _ in range(2):
        assert main([*LM.split(), "--out", "new"]) == 130
        assert "new: is in use by a run that is still going" in capsys.readouterr().err


def test_overwrite_replaces_a_run_and_its_metrics_at_the_first_save(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("seqkit.recipes.training.loop._Loop.train", interrupt)
    assert main([*LM.split(), "--out", "tag", "--overwrite"]) == 130
    assert not Path("tag/metrics.json").exists()
    with pytest.raises(sk.recipes.InputError, match="not finished an epoch"):
        sk.recipes.load("tag")


def test_a_damaged_run_is_never_taken_for_a_new_one(capsys):
    next(Path("lm/checkpoint").glob("*/manifest.json")).write_text("{")
    assert main(["lm", "--out", "lm", "--resume"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "is damaged" in line


@pytest.mark.parametrize(
    ("options", "message"),
    [({"epoch": 1}, "Did you mean epochs"), ({"epochs": 1.5}, "Pass a whole number")],
)
def test_options_from_python_are_checked(options, message):
    with pytest.raises(sk.recipes.InputError, match=message):
        sk.recipes.train("lm", **options)
