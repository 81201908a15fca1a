import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests import reference
from tests.helpers import assert_close, compilations, lists, randomised, sum_cell


def random_tree(rng, depth):
    size = rng.integers(0, 4)
    if depth == 1:
        return rng.integers(1, 9, size).tolist()
    return [random_tree(rng, depth - 1) for _ in range(size)]


def plain(tree):
    return jax.tree.map(np.ndarray.tolist, tree)


def total(tree):
    return sum(jax.tree.leaves(tree))


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_round_trips_with_empty_members_at_every_level(depth):
    rng = np.random.default_rng(depth)
    data = [[], *(random_tree(rng, depth) for _ in range(12))]
    levels = sk.pack_nested(data)
    assert len(levels) == depth
    assert plain(sk.unpack_nested(levels)) == data
    flat, offsets = sk.nested_to_offsets(levels)
    assert flat.tolist() == jax.tree.leaves(data)
    assert plain(sk.unpack_nested(sk.nested_from_offsets(flat, offsets))) == data

    sums = sk.pool(levels[-1], "sum")
    for outer in reversed(levels[:-1]):
        sums = sk.pool(sk.lookup(sums, outer), "sum")
    assert sums.tolist() == [total(item) for item in data]


def test_nested_pooling():
    outer, inner = sk.pack_nested([[[1, 2], [3]], [[4]]])
    sums = sk.lookup(sk.pool(inner, "sum"), outer)
    assert (lists(sums), sk.pool(sums, "sum").tolist()) == ([[3, 3], [4]], [6, 4])


def test_levels_with_nothing_below_them():
    outer, inner = sk.pack_nested([[], []], depth=2)
    assert sk.pool(sk.lookup(sk.pool(inner, "max"), outer), "mean").tolist() == [0, 0]
    assert plain(sk.unpack_nested(sk.pack_nested([[[], [[]]]]))) == [[[], [[]]]]


def test_arrays_are_innermost_sequences():
    outer, inner = sk.pack_nested([[np.ones((2, 5)), np.ones((1, 5))], []])
    assert (outer.lengths.tolist(), inner.values.shape[2:]) == ([2, 0], (5,))


def test_an_outer_rnn_hands_its_state_down():
    outer, inner = sk.pack_nested([[[1, 2], [], [3]], [], [[4], [5]]], num_segments=[4, 9])

    @jax.jit
    def running_totals(outer, inner):
        sums = sk.lookup(sk.pool(inner, "sum"), outer)
        _, so_far = sk.dynamic_rnn(sum_cell, sums, initial_state=0)
        before = sk.descend(sk.shift(so_far), outer, inner)
        return sk.dynamic_rnn(sum_cell, inner, initial_state=before)[1]

    result = sk.unpack_nested((outer, running_totals(outer, inner)))
    assert plain(result) == [[[1, 3], [], [6]], [], [[4], [9]]]


def test_descend_is_the_transpose_of_lookup():
    outer, inner = sk.pack_nested([[[1], [2]], [[3]]])
    outer = sk.repeat(outer, [2, 1])
    results = outer.with_values(randomised(jnp.zeros((*outer.values.shape, 2))))
    pull = jax.vjp(lambda table: sk.lookup(table, outer).values, jnp.zeros((3, 2)))[1]
    assert_close(sk.descend(results, outer, inner), pull(results.values))


def test_a_word_sentence_document_model_needs_no_index_arithmetic():
    rng = np.random.default_rng(0)
    data = [{"text": random_tree(rng, 3), "label": i} for i in range(30)]
    cell = randomised(sk.GRU.init(jax.random.key(0), 2, 2))
    table = randomised(jnp.zeros((9, 2)))

    @jax.jit
    def encode(levels):
        vectors = table
        for level in reversed(levels):
            vectors, _ = sk.dynamic_rnn(cell, sk.lookup(vectors, level))
        return vectors

    def by_hand(node):
        if isinstance(node, int):
            return table[node]
        state = cell.zero_state()
        for child in node:
            state, _ = step(cell, state, by_hand(child))
        return state

    step = jax.jit(reference.gru_step)
    epoch = list(sk.batches(data, rows=[2, 3, 6], time=[4, 5, 6], seed=1))
    with compilations() as seen:
        vectors = [np.asarray(encode(batch["text"])) for batch, _ in epoch]
    assert len(seen) == 1 < len(epoch)
    labels = []
    for (batch, index), got in zip(epoch, vectors, strict=True):
        used = index[index >= 0]
        assert plain(sk.unpack_nested(batch["text"])) == [data[i]["text"] for i in used]
        assert_close(got[: len(used)], np.stack([by_hand(data[i]["text"]) for i in used]))
        labels += batch["label"][: len(used)].tolist()
    assert sorted(labels) == list(range(30))


def test_fields_of_equal_lengths_and_sizes_share_a_layout():
    rng = np.random.default_rng(0)
    words = [random_tree(rng, 2) for _ in range(50)]
    data = [(sentence, [7] * len(sentence)) for sentence in words]
    for ((outer, _), tags), _ in sk.batches(data, rows=([2, 5], 2), time=([5, 4], 5), seed=0):
        np.testing.assert_array_equal(outer.segment_ids, tags.segment_ids)


def test_truncation_crops_every_level():
    levels = sk.pack_nested([[[1, 2, 3], [4], [5]]], time=[2, 2], too_long="truncate")
    assert plain(sk.unpack_nested(levels)) == [[[1, 2], [4]]]


TWO = [[[1]], [[2], [3, 4, 5]]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sk.pack_nested(TWO, time=[2, 2]), r"sequences\[1\]\[1\] has 3 steps"),
        (lambda: sk.pack_nested(TWO, rows=[1]), "there are 2 levels"),
        (lambda: sk.pack_nested([[[1], 2]]), r"sequences\[0\]\[1\] is a int"),
        (lambda: sk.batches(TWO, rows=[1, 1], time=[2, 3]), r"sequences\[1\] holds 2.*2 rows"),
        (lambda: sk.batches(TWO, rows=2, time=3), "a rows and a time for each level"),
        (lambda: sk.nested_from_offsets(jnp.ones(3), [[0, 3], [0, 1, 3]]), r"offsets\[0\] runs"),
        (lambda: sk.nested_from_offsets(jnp.ones(3), [0, 3]), "a list for each level"),
        (lambda: sk.unpack_nested(sk.pack_nested(TWO)[::-1]), "outermost first"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
