"""Checkpoints of a job in two processes on loopback. ``job.py`` holds what they do and assert."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import seqkit as sk
from tests.checkpoint.job import STEPS, TABLE

ROOT = Path(__file__).parents[2]


def run(*arguments, victim=None):
    """Runs the job to its end, or until ``victim`` has killed itself and the other has failed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.checkpoint.job", str(port)]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    processes = [
        subprocess.Popen([*command, str(i), *map(str, arguments)], cwd=ROOT, env=environment)
        for i in (0, 1)
    ]
    try:
        if victim is None:
            assert [process.wait(timeout=400) for process in processes] == [0, 0]
        else:
            assert processes[victim].wait(timeout=400) == -signal.SIGKILL
            # The survivor gets time to commit the save, if it wrongly would.
            with contextlib.suppress(subprocess.TimeoutExpired):
                assert processes[1 - victim].wait(timeout=3) != 0
    finally:
        for process in processes:
            process.kill()
            process.wait()


def names(folder):
    return sorted(path.name for path in folder.glob("save-*"))


def bytes_written_by(process, save):
    files = (save / "arrays" / f"ocdbt.process_{process}").rglob("*")
    return sum(path.stat().st_size for path in files if path.is_file())


def kill_and_resume(folder, model, victim, kill, *others):
    run(folder, model, "begin", kill, victim=victim)
    # Process 0 removes the unfinished save, if it survives to learn of the failure.
    assert names(folder / "run") in (["save-1", "save-unfinished"], ["save-1"])
    run(folder, model, "resume", *others)
    assert names(folder / "run") == ["save-1", "save-2"]
    assert sk.Checkpoint(folder / "run").arrays["['step']"] == STEPS


@pytest.mark.exhaustive
def test_a_job_that_loses_a_process_while_saving_resumes_exactly(tmp_path):
    others = "other_mesh", "errors", "separate_disks"
    kill_and_resume(tmp_path, "regression", 1, "kill_1_while_writing", *others)
    for process in (0, 1):
        assert 0.4 < bytes_written_by(process, tmp_path / "table" / "save-1") / TABLE.nbytes < 0.6
    for name in ("table", "errors", "disk0"):
        np.testing.assert_array_equal(sk.restore(tmp_path / name, TABLE), TABLE)


@pytest.mark.release
def test_a_hybrid_resumes_exactly_after_the_process_that_commits_is_killed(tmp_path):
    kill_and_resume(tmp_path, "hybrid", 0, "kill_0_while_committing")
