"""Paddle's ``sequence_*`` operators and its rank table."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqkit as sk
from tests.paddle.cases import cases, flat, levels, lod, ragged, verify


def output(case, *nested):
    values, lengths = lod(nested)
    assert lengths == case["outputs"]["lengths"]
    return {"out": values}


@pytest.mark.variants(6)
@cases("sequence_pool")
def test_sequence_pool(case):
    mode = case["attrs"]["pool_type"].replace("average", "mean")

    def pool(x, lengths):
        *outer, inner = levels(x, lengths)
        pooled = sk.pool(inner, mode, empty=case["attrs"]["pad_value"])
        return output(case, sk.lookup(pooled, outer[0])) if outer else {"out": pooled}

    verify(case, pool)


@cases("sequence_softmax")
def test_sequence_softmax(case):
    def softmax(x, lengths):
        *outer, inner = levels(x, lengths)
        return output(case, *outer, sk.softmax(inner))

    verify(case, softmax)


@cases("sequence_reverse")
def test_sequence_reverse(case):
    verify(case, lambda x, lengths: output(case, sk.reverse(ragged(x, lengths))))


@cases("sequence_expand")
def test_sequence_expand(case):
    def expand(x, lengths, y_lengths):
        level = case["attrs"]["ref_level"]
        if lengths:
            return output(case, sk.repeat(ragged(x, lengths), y_lengths[level]))
        return {"out": flat(sk.expand(x, levels(jnp.zeros(sum(y_lengths[-1])), y_lengths)[level]))}

    verify(case, expand, jit=False)


@cases("sequence_conv")
def test_sequence_conv(case):
    def conv(x, lengths, filter):
        kernel = filter.reshape(case["attrs"]["context_length"], x.shape[1], -1)
        start = case["attrs"]["context_start"]
        return output(case, sk.context_conv(ragged(x, lengths), kernel, start=start))

    verify(case, conv)


@cases("sequence_concat")
def test_sequence_concat(case):
    def concat(**inputs):
        count = case["attrs"]["num_inputs"]
        parts = [ragged(inputs[f"x_{i}"], inputs[f"lengths_{i}"]) for i in range(count)]
        return output(case, sk.concatenate(parts))

    verify(case, concat, jit=False)


@cases("sequence_slice")
def test_sequence_slice(case):
    def slice_(x, lengths, offset, length):
        return output(case, sk.slice(ragged(x, lengths), offset, length))

    verify(case, slice_, jit=False)


@pytest.mark.variants(2)
@cases("lod_rank_table")
def test_rank_table_and_the_split_into_steps(case):
    want, level = case["outputs"], case["attrs"]["level"]
    nested = levels(np.array(case["inputs"]["x"]), case["inputs"]["lengths"])
    ranked, below = nested[level], nested[level + 1 :]

    table = sk.rank_table(ranked)
    steps = table.to_steps(ranked)
    restored = table.from_steps(steps, ranked)
    table, steps, restored, below = jax.device_get((table, steps, restored, below))

    assert table.index.tolist() == want["rank_index"]
    assert table.lengths.tolist() == want["rank_length"]
    assert table.lengths[0] == np.count_nonzero(table.live) == want["max_length"]
    for step, live, expected in zip(steps, table.live, want["steps"], strict=False):
        values, lengths = lod([sk.pack([step[:live]]), *below])
        assert (values.tolist(), lengths[1:]) == (expected["x"], expected["lengths"])
    values, lengths = lod([*nested[:level], restored, *below])
    assert (values.tolist(), lengths) == (want["restored"], want["restored_lengths"])


def table_of(lengths):
    return sk.rank_table(ragged(jnp.zeros(sum(lengths[0])), lengths[:1]))


@cases("reorder_by_rank")
def test_reorder_by_rank(case):
    def reorder(x, lengths, table_lengths):
        table = table_of(table_lengths)
        if not lengths:
            return {"out": table.to_rank(x)}
        top, *below = levels(x, lengths)
        return output(case, table.to_rank(top), *below)

    verify(case, reorder, jit=False)


@cases("shrink_memory")
def test_shrink_memory(case):
    def shrink(x, lengths, table_lengths):
        table, step = table_of(table_lengths), case["attrs"]["step"]
        if lengths:
            return output(case, table.shrink(ragged(x, lengths), step))
        kept, rest = jnp.split(table.shrink(x, step), [int(table.live[step])])
        assert not rest.any()
        return {"out": kept}

    verify(case, shrink, jit=False)
