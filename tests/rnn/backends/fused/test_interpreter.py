"""The kernels themselves, in Mosaic GPU's interpreter with its race detector on."""

import contextlib
import itertools

import jax
import pytest

from seqkit.rnn.backends import fused
from tests.rnn.backends.fused import comparison
from tests.rnn.backends.fused.comparison import Case

pytestmark = pytest.mark.gpu_check

# Each cell at each size, in both dtypes, with the modes and the states dealt out among them.
SHAPES = itertools.product(("lstm", "gru"), fused.HIDDEN_SIZES, fused.DTYPES)
MODES = itertools.cycle(("forward", "reverse", "reset", "done", "reverse"))
CASES = [Case(*shape, next(MODES), states=i % 3 != 1) for i, shape in enumerate(SHAPES)]
CASES += [
    Case("replacing_gru", 64, "float16", "done"),
    Case("lstm", 64, "float16", rows=11, time=4),
    Case("gru", 256, "float16", rows=9, time=2),
    Case("lstm", 128, "float16", rows=8, time=1),
    Case("lstm", 64, "float16", time=0),
]


@contextlib.contextmanager
def interpreted(monkeypatch):
    """Runs kernels on the CPU. It yields a list, which gets an entry for each one that races."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from seqkit.rnn.backends.fused import sweep

    races, launch = [], sweep.sweep

    def note(*_):
        if gpu_callbacks.get_races().races_found:
            races.append(True)

    def watched(*arguments, **options):
        """The interpreter forgets its findings when the next kernel starts."""
        results = launch(*arguments, **options)
        jax.debug.callback(note, results, ordered=True)
        return results

    monkeypatch.setattr(sweep, "sweep", watched)
    monkeypatch.setattr(fused, "cannot_lower", lambda context: None)
    jax.clear_caches()
    # From jax 0.12, a race would otherwise raise inside one of the interpreter's threads.
    noting = {"on_race": "warn"} if hasattr(plgpu.InterpretGPUParams, "on_race") else {}
    # The interpreter's own index arithmetic is not written for strict promotion.
    with (
        plgpu.force_gpu_interpret_mode(
            plgpu.InterpretGPUParams(detect_races=True, inline_mgpu="ignore", **noting)
        ),
        jax.numpy_dtype_promotion("standard"),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        yield races
        jax.effects_barrier()
    jax.clear_caches()


@pytest.fixture
def no_races(monkeypatch):
    with interpreted(monkeypatch) as races:
        yield
    assert not races


@pytest.mark.usefixtures("no_races")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_every_gradient_match_the_scan(case):
    comparison.assert_matches_scan(case)


@pytest.mark.usefixtures("no_races")
@pytest.mark.parametrize(
    "case", [Case("lstm", 128, "bfloat16"), Case("gru", 256, "float16")], ids=str
)
def test_a_nan_stays_in_its_sequence(case):
    comparison.assert_isolated(case)


@pytest.mark.usefixtures("no_races")
def test_vmap_over_weights():
    comparison.assert_vmap_works(Case("gru", 64, "float16"))


@pytest.mark.parametrize("hidden", [128, 256])
def test_the_detector_notices_missing_synchronisation(monkeypatch, hidden):
    """It leaves out the fence within a block, or the wait for a message's store in a cluster."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    wait = plgpu.wait_smem_to_gmem
    if hidden == 128:
        monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
    else:
        monkeypatch.setattr(plgpu, "wait_smem_to_gmem", lambda n, **how: n or wait(n, **how))
    (cell, values, _), x, options = comparison.arguments(Case("lstm", hidden, "float16", time=4))
    with interpreted(monkeypatch) as races:
        comparison.loss("fused", x, options, cell, values, None)
    assert races
