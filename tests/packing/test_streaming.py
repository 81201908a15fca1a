import itertools
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqkit as sk
from tests.helpers import assert_close, lists, randomised


def numbered(lengths):
    return [1000 * i + np.arange(n) for i, n in enumerate(lengths)]


def shapes(batch):
    return str(jax.tree.map(lambda a: (a.shape, a.dtype), batch))


def shards_of(batch):
    return [jax.tree.map(lambda a, k=k: a[k], batch) for k in range(len(batch.index))]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    lengths=st.lists(st.integers(0, 25), max_size=40),
    rows=st.integers(1, 4),
    time=st.integers(1, 9),
    num_segments=st.none() | st.integers(1, 6),
    seed=st.none() | st.integers(0, 9),
    too_long=st.sampled_from(["split", "truncate", "keep_last"]),
    num_shards=st.integers(1, 3),
    buffer=st.integers(1, 3),
    as_iterator=st.booleans(),
)
def test_every_step_comes_once_and_in_order_in_one_shape(lengths, as_iterator, **options):
    data = [
        {"x": s, "twice": list(2 * s), "label": i} for i, s in enumerate(numbered([1, *lengths]))
    ]
    if not all(lengths):  # An empty list has no dtype to give a first batch.
        data = [{**example, "twice": 2 * example["x"]} for example in data]
    found = list(sk.stream(iter(data) if as_iterator else data, **options))
    assert len(set(map(shapes, found))) == 1
    seen, ended, going_on = [[] for _ in data], [], {}
    for batch in found:
        expected, going_on = going_on, {}
        for shard, (fields, index, offset, last) in enumerate(shards_of(batch)):
            assert [[n // 2 for n in s] for s in lists(fields["twice"])] == lists(fields["x"])
            assert ((index >= 0) == fields["x"].segment_mask).all()
            assert not last[index < 0].any()
            for i, steps in zip(np.flatnonzero(index >= 0), lists(fields["x"]), strict=True):
                assert (offset[i], fields["label"][i]) == (len(seen[index[i]]), index[i])
                assert (
                    (expected.pop(index[i]) == (shard, i))
                    if offset[i]
                    else index[i] not in expected
                )
                seen[index[i]] += steps
                ended += [index[i]] * int(last[i])
                going_on |= {} if last[i] else {index[i]: (shard, i)}
                assert last[i] or len(data[index[i]]["x"]) > options["time"]
        assert not expected
    crops = {"truncate": slice(options["time"]), "keep_last": slice(-options["time"], None)}
    kept = crops.get(options["too_long"], slice(None))
    assert seen == [example["x"][kept].tolist() for example in data]
    assert sorted(ended) == list(range(len(data)))


def test_split_sequences_give_what_whole_ones_do():
    rng, cell = np.random.default_rng(0), randomised(sk.GRU.init(jax.random.key(0), 2, 3))
    data = [rng.normal(size=(n, 2)) for n in (50, 3, 0, 17, 16, 33, 1)]
    state, finals = cell.zero_state(4), {}
    for x, index, offset, last in sk.stream(
        data, rows=2, time=16, num_segments=4, too_long="split"
    ):
        state, _ = sk.dynamic_rnn(cell, x, initial_state=np.where(offset[:, None] > 0, state, 0))
        finals |= dict(zip(index[last], state[last], strict=True))
    assert_close(np.stack([finals[i] for i in range(7)]), sk.dynamic_rnn(cell, sk.pack(data))[0])


def endless():
    rng = np.random.default_rng(0)
    return (np.ones(int(min(rng.lognormal(5.2, 0.7), 1024)), np.int32) for _ in itertools.count())


@pytest.mark.variants(1)
@pytest.mark.parametrize("too_long", ["error", "split"])
def test_an_endless_stream_is_full_lazy_and_of_bounded_memory(too_long):
    def peak(count):
        batches = sk.stream(endless(), rows=16, time=1024, seed=0, buffer=8, too_long=too_long)
        tracemalloc.start()
        full = sum((b.data.segment_ids >= 0).mean() for b in itertools.islice(batches, count))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert full / count > 0.95
        return most

    assert peak(300) < 1.1 * peak(30)


@pytest.mark.parametrize("too_long", ["truncate", "split"])
@pytest.mark.parametrize("source", [list, iter])
def test_a_seed_repeats_and_a_run_goes_on_from_the_middle(source, too_long):
    def run(**options):
        data = source(numbered(np.arange(60) % 11))
        return list(sk.stream(data, rows=2, time=8, buffer=3, too_long=too_long, **options))

    whole = run(seed=1)
    assert_close(run(seed=1, skip=7), whole[7:], 0)
    assert run(seed=1, skip=len(whole)) == []
    assert not np.array_equal(run(seed=2)[0].index, whole[0].index)
    halves = [run(seed=1, num_shards=2, process_index=i, process_count=2) for i in (0, 1)]
    assert_close(jax.tree.map(lambda *a: np.concatenate(a), *halves), run(seed=1, num_shards=2), 0)


def test_a_seed_shuffles_a_sorted_data_set_wholly():
    first = next(sk.stream([[0]] * 10_000, rows=1, time=500, buffer=1, seed=0))
    assert np.histogram(first.index[first.last], 5, (0, 10_000))[0].min() > 70


def test_nested_examples_and_fields_of_their_own_sizes():
    data = [{"text": [[i, i], [i]], "title": [i]} for i in range(20)]
    sizes = {"rows": {"text": [1, 2], "title": 1}, "time": {"text": [4, 3], "title": 9}}
    for batch in sk.stream(iter(data), **sizes, buffer=1):
        got = [[s.tolist() for s in text] for text in sk.unpack_nested(batch.data["text"])]
        assert got == [data[i]["text"] for i in batch.index[batch.last]]


def test_later_examples_take_the_first_ones_dtype_if_nothing_is_lost():
    def run(data):
        return [
            b.data.values.tolist()
            for b in sk.stream(data, rows=1, time=1, buffer=1, too_long="split")
        ]

    assert run([[0.5], [2]]) == [[[0.5]], [[2.0]]]
    with pytest.raises(ValueError, match=r"int32\[1, 1\] at first, and now of float32"):
        run([[1], [0.5]])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([[1]] * 500 + [[1] * 9], {}, r'examples\[500\] has 9 steps.*too_long="split"'),
        ([[1], "text"], {}, r"examples\[1\] is a str"),
        ([1, 2], {}, "not a sequence"),
        ([{"a": [1], "b": [1, 2]}], {"too_long": "split"}, r"fields of lengths \[1, 2\]"),
        ([[[1]]], {"too_long": "split", "rows": [1, 1]}, "no nested"),
        ({"a": [1]}, {}, "is a dict.*from_table"),
        ([[1]], {"skip": -1}, "skip is -1"),
        ([[1]], {"too_long": "wrap"}, "'split'"),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        list(sk.stream(data, **{"rows": 1, "time": 4, "buffer": 2, **options}))
