"""The same data gives the same batches, or the same error, whatever holds it."""

import datetime

import jax
import numpy as np
import pytest

import seqkit as sk

pa, pd, pl, hf = map(pytest.importorskip, ("pyarrow", "pandas", "polars", "datasets"))
pytest.importorskip("pyarrow.compute")
SHAPE = {"rows": 2, "time": 6, "num_segments": 5}


def masked(values):
    filled = [-9999 if value is None else value for value in values]
    return np.ma.masked_array(filled, [value is None for value in values])


def chunked(array):
    return pa.chunked_array([array[:1], array[1:1], array[1:]])


def encoded(sequences, encode):
    plain = pa.array(sequences)
    return pa.ListArray.from_arrays(plain.offsets, encode(plain.values), mask=plain.is_null())


def each(convert):
    return lambda sequences: [None if s is None else convert(s) if s else s for s in sequences]


def refilled(sequences):
    buffer = []
    for sequence in sequences:
        buffer[:] = sequence or []
        yield None if sequence is None else buffer


def by_name(make):
    return lambda sequences: make({"x": sequences})


HOLDERS = {
    "masked arrays": each(masked),
    "object arrays": each(lambda s: np.array(s, object)),
    "pandas series": each(lambda s: pd.Series(pd.array(s, "Float64" if 0.5 in s else "Int64"))),
    "polars series": each(lambda s: pl.Series(s, strict=False)),
    "arrow arrays": each(pa.array),
    "a buffer that is used again": refilled,
    "a pandas column": lambda sequences: pd.Series(sequences, index=range(9, 9 + len(sequences))),
    "a polars column": lambda sequences: pl.from_arrow(pa.array(sequences)),
    "an arrow column": pa.array,
    "in chunks": lambda sequences: chunked(pa.array(sequences)),
    "a dictionary": lambda sequences: encoded(sequences, pa.Array.dictionary_encode),
    "runs": lambda sequences: encoded(sequences, pa.compute.run_end_encode),
    "views": lambda sequences: pa.array(
        sequences, pa.list_view(pa.array(sequences).type.value_type)
    ),
}
TABLES = {
    "an arrow table": by_name(pa.table),
    "record batches": lambda sequences: iter(pa.table({"x": sequences}).to_batches(3)),
    "a polars frame": lambda sequences: pl.from_arrow(pa.table({"x": sequences})),
    "hugging face": by_name(hf.Dataset.from_dict),
    "its stream": lambda sequences: hf.Dataset.from_dict({"x": sequences}).to_iterable_dataset(),
}


def outcome(entry_point, data):
    try:
        return [
            (np.asarray(a).dtype, repr(np.asarray(a).tolist()))
            for a in jax.tree.leaves(entry_point(data))
        ]
    except (TypeError, ValueError) as error:
        return type(error), str(error)


def numbers(rng, count, whole, gaps):
    """Floats hold a 0.5, so that no container takes them for integers."""
    values = rng.integers(0, 4, count).tolist()
    values = values if whole else [0.5, *map(float, values[1:])][:count]
    return [None if i and rng.random() < gaps else value for i, value in enumerate(values)]


@pytest.mark.parametrize("seed", range(12))
def test_sequences_give_the_same_from_every_container(seed):
    rng, gaps = np.random.default_rng(seed), [0, 0.05, 0.4][seed % 3]
    data = [numbers(rng, n, seed % 2, gaps) for n in (3, *rng.integers(0, 6, 11))]
    if seed % 5 == 4:
        data[rng.integers(1, len(data))] = None
    for entry_point in (
        sk.pack,
        lambda data: list(sk.batches(data, **SHAPE, seed=0)),
        lambda data: list(sk.stream(data, **SHAPE, buffer=2)),
    ):
        want = outcome(entry_point, data)
        assert (None in data) == (want[0] is TypeError)
        for name, hold in HOLDERS.items():
            assert outcome(entry_point, hold(data)) == want, name
        want = outcome(entry_point, [{"x": sequence} for sequence in data])
        for name, hold in TABLES.items():
            assert outcome(entry_point, hold(data)) == want, name


COLUMNS = {
    "masked arrays": masked,
    "pandas series": pd.Series,
    "categoricals": pd.Categorical,
    "arrow arrays": pa.array,
}
ARROW = {
    "plain": pa.array,
    "a dictionary in chunks": lambda values: chunked(pa.array(values).dictionary_encode()),
    "runs": lambda values: pa.compute.run_end_encode(pa.array(values)),
}


@pytest.mark.parametrize("seed", range(12))
def test_a_table_gives_the_same_from_every_container(seed):
    rng = np.random.default_rng(seed)
    gaps = {"key": 0.2 * (seed % 4 == 1), "order": 0.2 * (seed % 4 == 2), "value": 0.3}
    table = {name: numbers(rng, 15, seed % 3, share) for name, share in gaps.items()}

    def entry_point(table):
        return sk.from_table(table, by="key", order_by="order")

    def held(hold):
        return {name: hold(values) for name, values in table.items()}

    want = outcome(entry_point, table)
    assert (None in table["key"] + table["order"]) == (want[0] is ValueError)
    others = {name: held(hold) for name, hold in COLUMNS.items()}
    others |= {name: pa.table(held(hold)) for name, hold in ARROW.items()}
    others |= {"pandas": pd.DataFrame(table), "polars": pl.DataFrame(table)}
    for name, other in (others | {"hugging face": hf.Dataset.from_dict(table)}).items():
        assert outcome(entry_point, other) == want, name


def test_a_missing_number_is_nan():
    data = np.ma.masked_equal([1.0, -9999, 3], -9999)
    for x in (sk.pack([data]), sk.pack([[1, None, 3]]), sk.Ragged.from_padded(data[None])):
        np.testing.assert_array_equal(x.values, [[1, np.nan, 3]])


def test_an_array_that_is_filled_again_is_taken_as_it_was():
    def examples(buffer):
        for i in range(4):
            buffer[:] = i
            yield {"x": buffer, "nested": (buffer[:1],)}

    for entry_point in (sk.batches, sk.stream):
        (batch,) = entry_point(examples(np.zeros(1, int)), rows=1, time=4)
        assert batch[0]["x"].values.tolist() == [[0, 1, 2, 3]]


def test_a_hugging_face_stream_keeps_each_epochs_order():
    rows = hf.Dataset.from_dict({"x": [[i] for i in range(40)]})
    data, orders = rows.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=8), []
    for epoch in range(2):
        data.set_epoch(epoch)
        orders.append([example["x"][0] for example in data])
        assert next(sk.stream(data, rows=1, time=40)).data["x"].values[0].tolist() == orders[-1]
    assert orders[0] != orders[1]


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_a_tensor_column_keeps_its_shape(axes):
    tensors = np.arange(45, dtype=np.float32).reshape(3, 5, 3).transpose(axes)
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)[1:]
    np.testing.assert_array_equal(sk.unpack(sk.pack(column)), tensors[1:])


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])
def test_the_columns_of_data_frames_are_matched_by_name(make):
    frames = [make({"a": [1], "b": [2]}), make({"b": [4], "a": [3]})]
    assert sk.pack(frames, rows=1).values.tolist() == [[[1, 2], [3, 4]]]
    found = sk.stream(iter(frames), rows=1, time=1, buffer=1)
    assert [batch.data.values.ravel().tolist() for batch in found] == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match=r"columns \['a', 'c'\], but the first has"):
        sk.pack([frames[0], make({"a": [1], "c": [2]})])


def test_keys_too_large_for_a_float_stay_apart():
    for keys in ([2**63 + 1, 2**63 + 2, 5], [2**63 + 1, 2**63 + 2, -5], [2**53 + 1, 2**53, 0.5]):
        assert sk.from_table({"k": keys, "v": [1, 2, 3]}, by="k")[0] == sorted(keys)


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ([datetime.datetime(2025, 1, 1), 45659], r"\[45659\], in row 1"),
        ([45659, datetime.datetime(2025, 1, 1)], "in row 1"),
        (["2025-01-01", "2025-02-30"], r"\['2025-02-30'\], in row 1"),
    ],
)
def test_the_value_that_cannot_order_is_the_one_quoted(order, message):
    with pytest.raises(TypeError, match=message):
        sk.from_table({"k": [0, 0], "t": order}, by="k", order_by="t")


@pytest.mark.parametrize("ranks", [[3, 1, 2], ["low", "mid", "high"]])
def test_ordered_categories_order_by_category(ranks):
    order = pd.Categorical([ranks[2], ranks[0], ranks[1]], ranks, ordered=True)
    frame = pd.DataFrame({"k": 0, "t": order, "v": [2, 0, 1]})
    tables = [frame, pa.table(frame), {**frame, "t": order}]
    if isinstance(ranks[0], str):
        tables.append(
            pl.DataFrame({"k": 0, "t": pl.Series([*order], dtype=pl.Enum(ranks)), "v": [2, 0, 1]})
        )
    for table in tables:
        assert sk.from_table(table, by="k", order_by="t")[1][0]["v"].tolist() == [0, 1, 2]
