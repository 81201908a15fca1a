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
    assert f"lm: cannot be written to ({os.strerror(errno.ENOSPC)}). Free space" in line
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
    def diverging(rate, steps, **_):
        return optax.sgd(lambda step: jnp.where(step < steps - 1 - steps_left, rate, jnp.nan))

    monkeypatch.setattr("seqkit.recipes.training.adam", diverging)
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


PREDICT = ["sentiment", "--infer-only", "--out", "sentiment", "--input", "new.txt", "--overwrite"]


def test_predictions_appear_whole_or_not_at_all(monkeypatch, capsys):
    def half(self, file, lines):
        file.write("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("new.txt").write_text("good\n")
    Path("old.csv").write_text("kept")
    before = sorted(os.listdir())
    monkeypatch.setattr("seqkit.recipes.predictions.Predictions.to_csv", half)
    for name in ("old.csv", "new.csv"):
        assert main([*PREDICT, "--predictions", name]) == 1
        assert "cannot be written" in capsys.readouterr().err
    assert (sorted(os.listdir()), Path("old.csv").read_text()) == (before, "kept")


def test_predictions_never_replace_an_input(capsys):
    Path("new.txt").write_text("good\n")
    Path("link.txt").symlink_to("new.txt")
    for path in ("new.txt", "link.txt", next(Path("sentiment/checkpoint").glob("*/manifest.json"))):
        assert main([*PREDICT, "--predictions", str(path)]) == 1
        assert "is an input of this run" in capsys.readouterr().err
    assert Path("new.txt").read_text() == "good\n"


@pytest.mark.exhaustive
@pytest.mark.parametrize("width", ["100000", "3000000"])
def test_a_model_past_the_memory_gets_one_line(width):
    command = ["sh", "-c", 'ulimit -v 16000000; exec "$@"', "sh", sys.executable, "-m", "seqkit"]
    done = subprocess.run([*command, *LM.split(), "--hidden-dim", width], capture_output=True)
    assert (done.returncode, b"Traceback" in done.stderr) == (1, False)
    assert done.stderr.splitlines()[-1].startswith(b"error: out of memory")


@pytest.mark.exhaustive
def test_a_batch_is_no_larger_than_the_data():
    assert main([*LM.split(), "--batch-size", str(10**9), "--seq-len", str(10**9)]) == 0
