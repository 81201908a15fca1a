"""Packing, on lengths and sizes that Hypothesis draws from a fixed seed."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import seqkit as sk
from tests.helpers import lists

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
LENGTHS = st.lists(st.integers(0, 12), min_size=1, max_size=30)


def numbered(lengths):
    """Sequences in which no number comes twice, so that none can stand in for another."""
    return [part.tolist() for part in np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])]


def assert_sound(x):
    """The constructor checks that each id is in range, in use and contiguous."""
    sk.Ragged(np.asarray(x.values), np.asarray(x.segment_ids), np.asarray(x.segment_mask))


@seeded
@given(LENGTHS, st.none() | st.integers(1, 8), st.integers(0, 3))
def test_unpack_undoes_pack(lengths, rows, spare):
    data = numbered(lengths)
    x = sk.pack(data, rows=rows, num_segments=len(data) + spare)
    assert_sound(x)
    assert lists(x) == data
    assert rows in (None, len(x.values))


@seeded
@given(LENGTHS, st.integers(12, 30))
def test_best_fit_leaves_at_most_one_row_half_empty(lengths, time):
    filled = (np.asarray(sk.pack(numbered(lengths), time=time).segment_ids) >= 0).sum(axis=1)
    assert (2 * filled <= time).sum() <= 1


@seeded
@given(
    LENGTHS, st.integers(1, 5), st.integers(1, 15), st.none() | st.integers(0, 9), st.integers(1, 3)
)
def test_an_epoch_has_one_shape_and_every_example_once(lengths, rows, time, seed, shards):
    data, found, shapes = numbered(lengths), [], set()
    options = {"seed": seed, "too_long": "truncate", "num_shards": shards}
    for stack, indices in sk.batches(data, rows=rows, time=time, **options):
        shapes.add((stack.values.shape, stack.segment_mask.shape))
        for *fields, index in zip(*vars(stack).values(), indices, strict=True):
            found += zip(index[index >= 0].tolist(), lists(sk.Ragged(*fields)), strict=True)
    assert len(shapes) == 1
    assert sorted(found) == [(i, sequence[:time]) for i, sequence in enumerate(data)]


@seeded
@given(st.integers(1, 100), st.integers(1, 7), st.integers(1, 9))
def test_the_rows_of_chunks_join_up_into_the_stream(steps, rows, time):
    chunks = [lists(chunk) for chunk in sk.chunks(np.arange(steps), rows=rows, time=time)]
    joined = [step for row in zip(*chunks, strict=True) for part in row for step in part]
    assert joined == list(range(steps))


@seeded
@given(
    st.lists(st.lists(st.lists(st.integers(0, 9), max_size=4), max_size=4), min_size=1, max_size=5)
)
def test_unpack_nested_undoes_pack_nested(corpus):
    found = sk.unpack_nested(sk.pack_nested(corpus, depth=2))
    assert [[sentence.tolist() for sentence in document] for document in found] == corpus
