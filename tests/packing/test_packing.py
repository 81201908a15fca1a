import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from seqkit.packing import placement
from tests.helpers import compilations, lists


def random_sequences(seed, count, longest):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, 99, n).tolist() for n in rng.integers(0, longest + 1, count)]


def validated(x):
    return sk.Ragged(x.values, x.segment_ids, x.segment_mask)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("shape", [{}, {"rows": 3}, {"time": 20}, {"rows": 12, "time": 9}])
def test_pack_then_unpack_gives_the_sequences_back(seed, shape):
    data = random_sequences(seed, 12, 9)
    x = validated(sk.pack(data, num_segments=15, **shape))
    assert lists(x) == data
    assert shape.items() <= dict(zip(("rows", "time"), x.values.shape, strict=True)).items()
    assert x.num_segments == 15


def test_pack_finds_an_exact_fit_that_is_given_in_order():
    data = [[1] * n for n in (4, 2, 2, 3, 3, 2)]
    assert sk.pack(data, rows=2, time=8).mask.all()


def test_pack_keeps_dtypes_shapes_and_fields():
    steps = np.ones((2, 3), jnp.bfloat16)
    x = sk.pack([[], steps, jnp.asarray(steps)])
    assert (x.values.dtype, x.values.shape[2:]) == (jnp.bfloat16, (3,))
    assert sk.pack([[], [1]]).values.dtype == jnp.int32
    assert sk.pack([steps[:0]]).values.shape == (1, 0, 3)
    assert sk.unpack(sk.pack([])) == []
    (one,) = sk.unpack(sk.pack([{"word": [1, 2], "tag": [3.0, 4.0]}]))
    assert (one["word"].tolist(), one["tag"].tolist()) == ([1, 2], [3.0, 4.0])


def test_truncation_is_only_on_request():
    data = [[1], list(range(9))]
    for call in (sk.pack, sk.batches):
        with pytest.raises(ValueError, match=r"sequences\[1\] has 9 steps.*time=8.*truncate"):
            call(data, rows=2, time=8)
    assert lists(sk.pack(data, time=8, too_long="truncate")) == [[1], list(range(8))]
    ((x, _),) = sk.batches(data, rows=2, time=8, too_long="truncate")
    assert lists(x) == [[1], list(range(8))]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sk.pack([[1, 2]] * 3, rows=1, time=4), "rows=2 or time=6"),
        (lambda: sk.pack([[1], [2]], num_segments=1), "num_segments is 1"),
        (lambda: sk.pack([1, 2]), r"sequences\[0\] is a int"),
        (lambda: sk.pack(["some text"]), "token ids"),
        (lambda: sk.pack([[1], ["word"]]), r"sequences\[1\] holds"),
        (lambda: sk.pack([[[1, 2]], [[1]]]), r"sequences\[1\] has steps of shape \(1,\)"),
        (lambda: sk.pack([[[1, 2], [1]]]), "pack_nested"),
        (lambda: sk.pack([[2**40]]), "does not fit int32"),
        (lambda: sk.pack([([1], [1, 2])]), r"sequences\[0\]\[1\] has 2 steps"),
        (lambda: sk.pack({"a": [1]}), "sequences is a dict"),
        (lambda: jax.jit(lambda s: sk.pack([s]))(jnp.ones(2)), "traced"),
        (lambda: sk.batches([[1]], rows=0, time=1), "rows is 0"),
        (lambda: sk.batches([[1]], rows=1, time=1.5), "time is 1.5"),
        (lambda: sk.batches([[1]], rows=1, time=1, too_long="drop"), "too_long is 'drop'"),
        (lambda: sk.batches([{"a": [1]}, {"b": [1]}], rows=1, time=1), r"\[1\] does not have"),
        (lambda: sk.batches([{"a": [1]}], rows={"b": 1}, time=1), "at field 'a'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("seed", [None, 0, 1, 2])
@pytest.mark.parametrize("num_segments", [None, 1, 5])
def test_batches_give_every_example_once_in_one_shape(seed, num_segments):
    data = random_sequences(seed or 0, 200, 12)
    epoch = sk.batches(data, rows=3, time=12, seed=seed, num_segments=num_segments)
    count, seen, shapes = len(epoch), [], set()
    for x, index in epoch:
        assert lists(validated(x)) == [data[i] for i in index[x.segment_mask]]
        assert (index[~x.segment_mask] == -1).all()
        seen += index[x.segment_mask].tolist()
        shapes.add((x.values.shape, x.values.dtype, index.shape))
        count -= 1
    assert (sorted(seen), len(shapes), count) == (list(range(200)), 1, 0)


def test_the_seed_decides_the_order_but_not_the_shape():
    data = random_sequences(0, 200, 12)
    first = [next(sk.batches(data, rows=3, time=12, seed=s))[1].tolist() for s in (0, 0, 1)]
    assert first[0] == first[1] != first[2]
    assert len(first[0]) == len(first[2])


def test_batches_of_nothing_and_of_empty_sequences():
    assert list(sk.batches([], rows=1, time=1)) == []
    assert sum(x.segment_mask.sum() for x, _ in sk.batches([[]] * 9, rows=1, time=2)) == 9


def test_lengths_like_imdb_fill_95_percent_with_no_drift_in_length():
    lengths = np.random.default_rng(0).lognormal(5.2, 0.65, 10_000).astype(int)
    data = [np.zeros(n, np.int8) for n in lengths]
    epoch = list(sk.batches(data, rows=16, time=1024, seed=0, too_long="truncate"))
    assert np.mean([x.segment_ids >= 0 for x, _ in epoch]) > 0.95
    counts = [x.segment_mask.sum() for x, _ in epoch]
    assert np.mean(counts[:30]) == pytest.approx(np.mean(counts[-31:-1]), rel=0.1)


def test_the_work_of_batching_grows_linearly(monkeypatch):
    tries, place = collections.Counter(), placement.Rows.place

    def counted(self, lengths):
        tries[size] += 1
        return place(self, lengths)

    monkeypatch.setattr(placement.Rows, "place", counted)
    for size in (500, 5000):
        sk.batches([[0] * 5] * size, rows=2, time=8)
    assert tries[5000] < 11 * tries[500]


def test_pairs_are_packed_independently_under_the_same_ids():
    sources, targets = random_sequences(0, 100, 9), random_sequences(1, 100, 4)
    examples = list(zip(sources, targets, range(100), strict=True))
    seen = []
    for (source, target, label), index in sk.batches(examples, rows=(4, 2, None), time=9, seed=0):
        used = index[source.segment_mask].tolist()
        assert (source.values.shape, target.values.shape) == ((4, 9), (2, 9))
        assert lists(validated(source)) == [sources[i] for i in used]
        assert lists(validated(target)) == [targets[i] for i in used]
        assert label[target.segment_mask].tolist() == used
        seen += used
    assert sorted(seen) == list(range(100))


@pytest.mark.parametrize(("steps", "rows", "time"), [(23, 3, 4), (24, 3, 4), (2, 3, 4), (0, 2, 2)])
def test_chunks_continue_each_row_and_drop_nothing(steps, rows, time):
    stream = np.arange(steps)
    chunks = list(sk.chunks((stream, -stream), rows=rows, time=time))
    assert all(validated(x).values[0].shape == (rows, time) for x in chunks)
    pieces = [sk.unpack(x) for x in chunks]
    joined = [pair for r in range(rows) for p in pieces for pair in zip(*p[r], strict=True)]
    assert joined == list(zip(stream, -stream, strict=True))


def test_packing_a_new_shape_compiles_nothing():
    with compilations() as seen:
        x = sk.pack([np.ones((n, 13)) for n in (17, 3)])
    assert seen == []
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))


def test_keep_last_crops_the_start_of_every_field_and_at_every_level():
    data, want = [[1], list(range(9)), [], [2, 3, 4]], [[1], [6, 7, 8], [], [2, 3, 4]]
    assert lists(sk.pack(data, time=3, too_long="keep_last")) == want
    examples = [{"a": s, "b": s} for s in data]
    ((x, index),) = sk.batches(examples, rows=4, time={"a": 3, "b": 1}, too_long="keep_last")
    assert lists(x["a"]) == [want[i] for i in index]
    assert lists(x["b"]) == [want[i][-1:] for i in index]
    levels = sk.pack_nested([[[1], [2, 3, 4], [5]], [[6]]], time=[2, 2], too_long="keep_last")
    assert (levels[0].lengths.tolist(), lists(levels[1])) == ([2, 1], [[3, 4], [5], [6]])
    with pytest.raises(TypeError, match=r"sequences\[0\]\[2\] is a str"):
        sk.pack_nested([[[1], [2], "three"]], time=[2, 2], too_long="keep_last")
