"""Data that 32 bits would destroy is an error, by whichever way it comes in."""

import numpy as np
import pytest

import seqkit as sk

RNG = np.random.default_rng(0)
TIMES = 1_700_000_000.0 + np.arange(4)
DESTROYED = {
    "unix times": TIMES,
    "fractional times": TIMES + 0.25,
    "days apart": 1_700_000_000.0 + np.array([0, 86_401, 999_999, 3_000_001]),
    "fractional and an hour apart": 1_700_000_000.0 + np.cumsum(RNG.uniform(3000, 4000, 200)),
    "newest first": TIMES[::-1],
    "nanoseconds": TIMES * 1e9,
    "with a gap": np.array([1_700_000_001, np.nan, 1_700_000_002, 1_700_000_003]),
    "latitudes": 37.774929 + 1e-6 * np.arange(4),
    "ids": np.array([5.0, 2**24 + 1, 7, 2**25 + 3, 9]),
    "overflow": np.array([1e300, 1, 2, 3]),
    "one feature of two": np.stack([np.linspace(0, 1, 4), TIMES + 0.5], axis=1),
}


class Stored:
    """A data set with only ``__getitem__``, which ``batches`` reads again for each batch."""

    def __init__(self, examples):
        self.examples = examples

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, i):
        return self.examples[i]


def whole(t):
    return {"rows": 1, "time": len(t)}


def like(t):
    return sk.pack([np.zeros(len(t))])


def one_step_each(t):
    return sk.pack(np.zeros((len(t), 1)))


def table(t):
    return sk.from_table({"id": np.zeros(len(t)), "t": t}, by="id")[1]


WAYS_IN = {
    "pack": lambda t: sk.pack([{"t": t}]),
    "pack lists": lambda t: sk.pack([t.tolist()]),
    "pack_nested": lambda t: sk.pack_nested([[t]], depth=2),
    "batches": lambda t: sk.batches([{"t": t}], **whole(t)),
    "batches stored": lambda t: sk.batches(Stored([{"t": t}]), **whole(t)),
    "stream": lambda t: next(sk.stream([{"t": t}], **whole(t))),
    "stream split": lambda t: next(sk.stream([{"t": t}], **whole(t), too_long="split")),
    "chunks": lambda t: sk.chunks({"t": t}, rows=1, time=2),
    "from_table": lambda t: sk.pack(table(t)),
    "Ragged": lambda t: sk.Ragged(t[None], np.zeros((1, len(t)), int), [True]),
    "from_padded": lambda t: sk.Ragged.from_padded({"t": t[None]}),
    "from_packed": lambda t: sk.Ragged.from_packed(t[None], [[1] * len(t)], max_per_row=1),
    "from_offsets": lambda t: sk.Ragged.from_offsets(t, [0, len(t)]),
    "nested_from_offsets": lambda t: sk.nested_from_offsets(t, [[0, 1], [0, len(t)]]),
    "with_values": lambda t: like(t).with_values(t[None]),
    "lookup": lambda t: sk.lookup(t, sk.pack([[0]])),
}
REMEDY = "holds float64 numbers that float32 cannot keep.*Subtract an origin.*jax_enable_x64"


@pytest.mark.parametrize("way", WAYS_IN)
def test_data_that_float32_would_destroy_is_an_error(way):
    for values in DESTROYED.values():
        with pytest.raises(ValueError, match=REMEDY):
            WAYS_IN[way](values)


def test_the_error_names_the_field():
    with pytest.raises(ValueError, match=r"sequences\[:\]\['t'\] holds.*1700000003\.0"):
        sk.pack([{"x": np.ones(4), "t": TIMES}])
    with pytest.raises(ValueError, match=r"values\['t'\] holds"):
        sk.Ragged.from_padded({"x": np.ones((1, 4)), "t": TIMES[None]})


def test_one_time_for_each_sequence_is_an_error_too():
    with pytest.raises(ValueError, match=REMEDY):
        sk.batches([{"x": [1], "start": t} for t in TIMES], rows=1, time=4)
    with pytest.raises(ValueError, match=REMEDY):
        sk.expand(TIMES, one_step_each(TIMES))


def test_integers_that_become_floats_for_a_later_missing_value_are_checked():
    examples = Stored([TIMES.astype(int)] * 256 + [[1, None]])
    with pytest.raises(ValueError, match=REMEDY):
        next(sk.batches(examples, rows=1, time=4))


def test_each_remedy_works(request):
    assert sk.pack([TIMES - TIMES[0]]).values.tolist() == [[0, 1, 2, 3]]
    assert sk.pack([TIMES.astype(np.float32)]).values.tolist() == [[1.7e9] * 4]
    request.getfixturevalue("x64")
    assert sk.pack([TIMES]).values.tolist() == [TIMES.tolist()]


@pytest.mark.filterwarnings("error")
def test_ordinary_float64_passes_quietly():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(5000, 3))
    ordinary = [noise, 1e9 * noise, 1e-50 * noise, 0.1 + 0 * noise, np.tanh(20 * noise), [np.nan]]
    ordinary += [np.where(noise > 0, v, noise) for v in (np.nan, np.inf, -1e30)]
    ordinary += [np.where(noise > 0, -1e12, 0), np.arange(100_000.0), np.arange(100_000) / 100]
    ordinary += [
        np.cos(np.arange(3)[:, None] * 1e-4 ** np.linspace(0, 1, 64)),  # Sinusoidal positions.
        101_325 + 500 * np.sin(np.arange(200_000) / 1e4),  # Air pressure.
        np.cumsum(rng.integers(50_000, 90_000, 1000)).astype(float),  # Two years in seconds.
    ]
    # A stream checks each batch on its own, and must not stop at an unlucky one.
    ordinary += [*(3e4 + np.cumsum(rng.normal(size=(300, 50)), axis=1))]
    for values in ordinary:
        assert sk.pack([values]).values.dtype == np.float32


@pytest.mark.parametrize("junk", [1e300, 2**40])
def test_padding_may_hold_what_32_bits_cannot(junk):
    x = sk.Ragged.from_padded(np.array([[1, 2, junk]]), [2])
    assert sk.pool(x, "sum").tolist() == [3]
    assert sk.pool(x.with_values(np.array([[4, 5, junk]])), "sum").tolist() == [9]
