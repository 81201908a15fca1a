"""The run on a GPU keeps what it has when a stage hangs or fails, or a peer cannot load."""

import sys

import pytest

from benchmarks import hardware, setting


@pytest.mark.exhaustive
def test_a_stage_that_hangs_or_faults_costs_no_other(tmp_path, monkeypatch):
    programs = {
        "imdb": "print('a figure')",
        "rows": "import time; print('begun'); time.sleep(600)",
        "pooling": "import os; os._exit(3)",
        "fused": "print('the last figure')",
    }

    def command_for(stage, out, options):
        return [sys.executable, "-c", programs[stage.name]], out / "benchmark.txt"

    monkeypatch.setattr(hardware, "command_for", command_for)
    flags = ["--rehearse", "--minutes", "0.2", "--out", str(tmp_path), "--stages", *programs]
    assert hardware.main(flags) == 1
    lines = (tmp_path / "summary.txt").read_text().splitlines()
    endings = ["imdb: done", "rows: out of time", "pooling: FAILED with status 3", "fused: done"]
    assert [line.partition(" after ")[0] for line in lines] == endings
    assert (tmp_path / "benchmark.txt").read_text() == "a figure\nbegun\nthe last figure\n"
    with pytest.raises(SystemExit, match="from another run"):
        hardware.main(flags)


def test_a_peer_that_cannot_load_is_reported_and_left_out(monkeypatch, capsys):
    def broken(name):
        raise AttributeError("module 'jax' has no attribute 'old'")

    monkeypatch.setattr(setting.importlib, "import_module", broken)
    monkeypatch.setattr(setting, "missing", {})
    assert setting.peer.__wrapped__("flax") is None
    monkeypatch.undo()
    assert "flax is left out" in capsys.readouterr().err
