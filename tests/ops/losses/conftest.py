"""Fixtures that run a test on each form of a loss, on a CPU that pretends to be an accelerator."""

import jax
import pytest

from seqkit._base import hardware
from seqkit.ops.losses import classes, crf_accelerator


def _use(form, monkeypatch):
    if form == "cpu":
        yield form
        return
    jax.clear_caches()
    monkeypatch.setattr(hardware, "on_cpu", lambda: False)
    # Small inputs then take several blocks.
    monkeypatch.setattr(classes, "_ACCELERATOR_LOGITS", classes._CPU_LOGITS)
    monkeypatch.setattr(crf_accelerator, "_PAIRS_IN_BLOCK", 1000)
    if form == "many_tags":
        monkeypatch.setattr(crf_accelerator, "_MOST_TAGS", 0)
    yield form
    jax.clear_caches()


@pytest.fixture(params=["cpu", "accelerator"])
def form(request, monkeypatch):
    yield from _use(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "few_tags", "many_tags"])
def crf_form(request, monkeypatch):
    yield from _use(request.param, monkeypatch)
