"""What a run does when its reader leaves, its disk fills, or its numbers blow up."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import optax
import pytest

import seqkit as sk
from seqkit.recipes.cli import main

pytestmark = pytest.mark.usefixtures("saved", "with_optax")

LM = "lm --train text.txt --hidden-dim 4 --batch-size 2 --seq-len 8 --num-samples 8 --epochs 1"
TRAIN = [*LM.split(), "--out", "new"]


@pytest.mark.exhaustive
def test_a_run_whose_reader_has_left_finishes_and_saves():
    program = """
import sys, jax
from seqkit.recipes.cli import main
jax.config.update("jax_disable_most_optimizations", True)
sys.exit(main(sys.argv[1:]))
"""
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        done = subprocess.run([sys.executable, "-c", program, *TRAIN], stdout=pipe, stderr=pipe)
    assert done.returncode == 0
    assert Path("new/metrics.json").exists()


def test_a_disk_that_fills_gets_one_line_and_keeps_the_last_save(monkeypatch, capsys):
    usage, before = shutil.disk_usage("."), sk.Checkpoint("lm/checkpoint").metadata
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100))
    assert main([*LM.split(), "--out", "lm", "--overwrite", "--quiet"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"lm: cannot be written to ({os.strerror(errno.ENOSPC)}). Make room" in line
    assert sk.Checkpoint("lm/checkpoint").metadata == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs a device that is always full")
def test_predictions_that_cannot_be_written_are_a_failure(monkeypatch, capsys):
    with open("/dev/full", "w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        assert main(["sentiment", "--infer-only", "--out", "sentiment", "--text", "good"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert os.strerror(errno.ENOSPC) in line


@pytest.mark.variants(1)
@pytest.mark.parametrize("steps_left", [0, 1])
def test_divergence_in_the_last_steps_is_an_error_and_is_not_saved(steps_left, monkeypatch, capsys):
    def spoiling(rate, steps, **_):
        return optax.sgd(lambda step: jnp.where(step < steps - 1 - steps_left, rate, jnp.nan))

    monkeypatch.setattr("seqkit.recipes.training.adam", spoiling)
    assert main([*TRAIN, "--quiet"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "Lower --learning-rate" in line
    assert not Path("new/metrics.json").exists()
    assert all(jnp.isfinite(v).all() for v in sk.Checkpoint("new/checkpoint").arrays.values())


def test_a_log_that_is_no_terminal_gets_plain_lines(monkeypatch, capsys):
    monkeypatch.setattr("seqkit.recipes.training.meter._SECONDS_BETWEEN_LINES", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    assert main(LM.split()) == 0
    log = capsys.readouterr().err
    assert "\nepoch 1/1: step 1/" in log
    assert log.replace("\n", "").isprintable()
