"""The back ends of ``linear_recurrence``, and complex numbers in it and in the scan."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests import reference
from tests.contract.pretending import ACCELERATOR, patched
from tests.helpers import assert_close, has_native, lay_out, layout_ids

LENGTHS = (3, 0, 4, 1)
IDS = layout_ids("scattered", LENGTHS, 2, 6)
needs_native = pytest.mark.skipif(not has_native(), reason="the native kernels were not built")


def drawn(dtype, *shape, seed):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imaginary if dtype == np.complex64 else real).astype(dtype)


def assert_as_a_plain_loop(run, dtype, flag, reverse):
    """``run`` has the arguments of ``linear_recurrence``. The decay is one for each channel."""
    x = lay_out([np.zeros(n) for n in LENGTHS], IDS)
    flags = np.arange(IDS.size).reshape(IDS.shape) % 3 == 0
    # In reverse, the plain loop meets an episode's last step first.
    plain_flag = {"reset": "done", "done": "reset"}[flag] if reverse else flag

    def batched(a, b, initial):
        options = {"initial_state": initial, "reverse": reverse, flag: flags}
        finals, y = run(a, x.with_values(b), **options)
        return [(finals[i], y.values[i == IDS]) for i in range(len(LENGTHS))]

    def plain(a, b, initial):
        return [
            reference.loop(
                lambda h, b: (a * h + b,) * 2,
                h,
                b[i == IDS],
                reverse,
                **{plain_flag: flags[i == IDS]},
            )
            for i, h in enumerate(initial)
        ]

    def gradients(function):
        def loss(*arguments):
            results = function(*arguments)
            return sum(
                jnp.sin(a.real + 2 * a.imag).sum() for a in jax.tree.leaves(results)
            ), results

        b = drawn(dtype, *IDS.shape, 2, seed=1)
        b[IDS < 0] = np.nan
        arguments = drawn(dtype, 2, seed=0), b, drawn(dtype, len(LENGTHS), 2, seed=2)
        return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(*arguments)

    for got, want in zip(*(jax.tree.leaves(gradients(f)) for f in (batched, plain)), strict=True):
        assert got.dtype == want.dtype
        assert_close((got.real, got.imag), (want.real, want.imag))


@needs_native
@pytest.mark.parametrize(
    ("flag", "reverse"),
    [
        ("reset", True),
        pytest.param("done", True, marks=pytest.mark.exhaustive),
        pytest.param("done", False, marks=pytest.mark.exhaustive),
    ],
)
def test_the_native_kernel_takes_flags_in_either_direction(flag, reverse):
    run = functools.partial(sk.linear_recurrence, kernel="native")
    assert_as_a_plain_loop(run, np.float32, flag, reverse)


@pytest.mark.parametrize(
    "kernel", ["auto", pytest.param("associative", marks=pytest.mark.exhaustive)]
)
def test_complex_numbers_match_a_plain_loop(kernel):
    run = functools.partial(sk.linear_recurrence, kernel=kernel)
    assert_as_a_plain_loop(run, np.complex64, "done", True)


@pytest.mark.exhaustive
def test_complex_numbers_work_in_a_cell_and_its_context():
    def run(a, b, **options):
        context = jnp.broadcast_to(a, (b.num_segments, *a.shape))
        return sk.dynamic_rnn(lambda h, b, a: (a * h + b,) * 2, b, context=context, **options)

    assert_as_a_plain_loop(run, np.complex64, "reset", False)


@needs_native
def test_the_back_end_follows_the_device():
    def chosen(a, width=8):
        b = sk.pack([np.ones((200, width))])
        ((operation, choice),) = sk.which_kernels(sk.linear_recurrence, a, b)
        assert operation == "linear_recurrence"
        return choice.kernel

    assert (chosen(0.5), chosen(0.5, width=1), chosen(0.5j)) == ("native", "scan", "scan")
    with patched(ACCELERATOR):
        assert chosen(0.5) == "associative"


@needs_native
def test_a_kernel_that_is_unknown_or_cannot_run_is_refused():
    b = sk.pack([[1.0]])
    with pytest.raises(ValueError, match=r"kernel is 'fused'.*'associative'"):
        sk.linear_recurrence(0.5, b, kernel="fused")
    with pytest.raises(ValueError, match=r"complex64.*kernel=\"scan\""):
        sk.linear_recurrence(0.5j, b, kernel="native")
