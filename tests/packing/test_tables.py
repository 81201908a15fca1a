import collections
import datetime
import decimal
import json
import pickle

import numpy as np
import pytest

import seqkit as sk

UTC, NAN = datetime.UTC, np.nan


@pytest.fixture(params=["dict", "pandas.DataFrame", "polars.DataFrame", "pyarrow.table"])
def table(request):
    package, _, name = request.param.rpartition(".")
    return getattr(pytest.importorskip(package), name) if package else dict


def plain(sequences):
    return [{name: column.tolist() for name, column in each.items()} for each in sequences]


@pytest.mark.parametrize(
    "keys",
    [
        ["b", "", "é", "10", "9", "=1+1"],
        [3, 5, 4, 0, -1, 2],
        [2**62, -(2**62), 7, 8, 9, 1],
        [0.5, -1.0, 2.0, 7.0, 1e9, 3.0],
        [True, False] * 3,
    ],
)
@pytest.mark.parametrize("scale", [1, 2**58, 0.5])
def test_unsorted_rows_against_a_loop(table, keys, scale):
    rng = np.random.default_rng(0)
    columns = {"key": [keys[i] for i in rng.integers(6, size=200)], "row": list(range(200))}
    columns["time"] = (rng.integers(-9, 9, 200) * scale).tolist()
    groups = collections.defaultdict(list)
    for key, row, time in zip(*columns.values(), strict=True):
        groups[key].append((time, row))
    found, sequences = sk.from_table(table(columns), by="key", order_by="time")
    assert found == sorted(groups)
    assert [list(zip(s["time"], s["row"], strict=True)) for s in sequences] == [
        sorted(groups[k]) for k in found
    ]


def test_several_keys_and_no_order(table):
    columns = {"a": ["y", "x", "y", "y"], "b": [2, 1, 1, 2], "v": [4, 3, 2, 1]}
    keys, sequences = sk.from_table(table(columns), by=["a", "b"])
    assert keys == [("x", 1), ("y", 1), ("y", 2)]
    assert plain(sequences) == [{"v": [3]}, {"v": [2]}, {"v": [4, 1]}]
    assert sk.pool(sk.pack(sequences), "sum")["v"].tolist() == [3, 2, 5]
    assert sk.from_table(table({n: np.zeros(0) for n in columns}), by="a", order_by="b") == ([], [])


@pytest.mark.parametrize(
    ("times", "gap"),
    [
        ([datetime.datetime(2024, 1, 1, 0, 0, 1, 500_000), datetime.datetime(2024, 1, 1)], 1.5),
        ([datetime.datetime(2024, 1, 1, h, tzinfo=UTC) for h in (1, 0)], 3600),
        ([datetime.date(2024, 3, 1), datetime.date(2024, 2, 28)], 2 * 86_400),
        (["2024-01-01T00:00:00-02:00", "2024-01-01 01:00:00Z"], 3600),
        ([datetime.timedelta(minutes=1), datetime.timedelta(0)], 60),
    ],
)
def test_dates_order_the_steps_and_become_seconds(table, times, gap):
    _, sequences = sk.from_table(
        table({"k": [0, 0], "t": times, "v": [1, 2]}), by="k", order_by="t"
    )
    assert plain(sequences) == [{"t": [0, gap], "v": [2, 1]}]


def test_missing_numbers_decimals_and_vectors(table):
    columns = {
        "k": [0, 0],
        "n": [1, None],
        "d": [decimal.Decimal("1.5")] * 2,
        "v": [[1, 2], [3, 4]],
    }
    (found,) = sk.from_table(table(columns), by="k")[1]
    np.testing.assert_equal(found, {"n": [1, NAN], "d": [1.5, 1.5], "v": [[1, 2], [3, 4]]})


def test_pandas_own_dtypes():
    pandas = pytest.importorskip("pandas")
    columns = {
        "k": pandas.Categorical(["b", "a", "b"], ["b", "c", "a"]),
        "n": pandas.array([1, None, 3], "Int64"),
    }
    keys, sequences = sk.from_table(pandas.DataFrame(columns, index=[7, 7, 1]), by="k")
    assert keys == ["a", "b"]
    np.testing.assert_equal(sequences, [{"n": [NAN]}, {"n": [1, 3]}])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"k": ["a", None]}, "Column 'k' has no value in row 1"),
        ({"k": [NAN, 1.0]}, "Column 'k' has no value in row 0"),
        ({"t": [1, None]}, "Column 't' has no value in row 1"),
        ({"t": [None, datetime.datetime(2024, 1, 1)]}, "Column 't' has no value in row 0"),
        ({"t": ["10", "9"]}, "Column 't' holds values such as.*numbers or dates"),
        ({"t": ["1-2-2024", "2-1-2024"]}, "Column 't' holds values such as"),
        ({"v": ["1", "x"]}, "Column 'v' holds values such as.*leave it out"),
        ({"v": [datetime.date(2024, 1, 1)] * 2}, "Column 'v' holds dates"),
        ({"v": [[1], [1, 2]]}, "Column 'v' holds"),
    ],
)
def test_a_bad_column_is_named(table, columns, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sk.from_table(
            table({"k": [0, 0], "t": [0, 1], "v": [0, 1]} | columns), by="k", order_by="t"
        )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"key": [1], "v": [1]}, r"no column 'k'. Pass one of \['key', 'v'\]"),
        ({"k": [1]}, "leave one for the steps"),
        ({"k": [1], "v": [1, 2]}, "one length"),
        ({"k": [1, "a"], "v": [1, 2]}, "Column 'k' mixes keys"),
        ([1, 2], "table is a list"),
    ],
)
def test_a_bad_table_is_named(given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sk.from_table(given, by="k")


def test_static_columns_become_one_value_for_each_sequence(table):
    columns = {"k": [7, 3, 7, 3], "area": [2.5, None, 2.5, None], "v": [1, 2, 3, 4]}
    _, sequences = sk.from_table(table(columns), by="k", static=["area", "k"])
    ((batch, index),) = sk.batches(sequences, rows=2, time=2)
    np.testing.assert_equal(batch["area"], np.array([NAN, 2.5])[index])
    assert batch["k"].tolist() == np.array([3, 7])[index].tolist()
    assert sk.pool(batch["v"], "sum").tolist() == np.array([6, 4])[index].tolist()
    with pytest.raises(TypeError, match=r"\['area'\] is a float64.*use sk\.batches"):
        sk.pack(sequences)


@pytest.mark.parametrize(("a", "b", "c", "new"), [("a", "b", "c", "aa"), (10, 20, 30, 15)])
def test_codes_stay_the_same_between_training_and_prediction(table, a, b, c, new):
    columns = {"k": [0, 0, 0, 0], "v": [c, None, a, b]}
    train = sk.from_table(table(columns), by="k", categories="v")
    assert train.categories == {"v": [None, a, b, c]}
    assert plain(train.sequences) == [{"v": [3, 0, 1, 2]}]
    saved = json.loads(json.dumps(train.categories))
    for values, want in [([c, new, None], [3, 0, 0]), ([b] * 3, [2] * 3), ([None] * 3, [0] * 3)]:
        (found,) = sk.from_table(table({"k": [1] * 3, "v": values}), by="k", categories=saved)[1]
        assert (found["v"].tolist(), found["v"].dtype) == (want, np.int32)


@pytest.mark.parametrize("kind", ["list", "masked", "Int64", "category", "polars", "pyarrow"])
def test_a_gap_does_not_merge_large_integer_categories(kind):
    values = [2**60 + 2, None, 2**60 + 1]
    column = {
        "list": lambda: values,
        "masked": lambda: np.ma.masked_equal([value or 0 for value in values], 0),
        "Int64": lambda: pytest.importorskip("pandas").Series(values, dtype="Int64"),
        "category": lambda: pytest.importorskip("pandas").Series(values, dtype="category"),
        "polars": lambda: pytest.importorskip("polars").Series(values),
        "pyarrow": lambda: pytest.importorskip("pyarrow").array(values),
    }[kind]()
    for categories in ("v", {"v": [None, 2**60 + 1, 2**60 + 2]}):
        found = sk.from_table({"k": [0] * 3, "v": column}, by="k", categories=categories)
        assert found.categories == {"v": [None, 2**60 + 1, 2**60 + 2]}
        assert plain(found.sequences) == [{"v": [2, 0, 1]}]


def test_names_may_be_a_frames_columns():
    frame = pytest.importorskip("pandas").DataFrame({"k": [0, 0], "a": ["y", "x"], "b": ["z"] * 2})
    keys, sequences = sk.from_table(frame, by=frame.columns[:1], categories=frame.columns[1:])
    assert (keys, plain(sequences)) == ([(0,)], [{"a": [2, 1], "b": [1, 1]}])


def test_months_count_from_their_first_days():
    months = np.array(["2024-03", "2024-01"], "datetime64[M]")
    _, sequences = sk.from_table({"k": [0, 0], "t": months}, by="k", order_by="t")
    assert plain(sequences) == [{"t": [0, 60 * 86_400]}]


@pytest.mark.parametrize("package", ["pandas", "polars", "pyarrow"])
def test_a_categorical_dtypes_own_codes_are_ignored(package):
    library, values = pytest.importorskip(package), ["c", None, "b"]
    column = {
        "pandas": lambda: library.Categorical(values, ["z", "c", "b"]),
        "polars": lambda: library.Series(values, dtype=library.Categorical),
        "pyarrow": lambda: library.array(values).dictionary_encode(),
    }[package]()
    frame = (library.table if package == "pyarrow" else library.DataFrame)(
        {"k": [0] * 3, "v": column}
    )
    assert plain(sk.from_table(frame, by="k", categories="v")[1]) == [{"v": [2, 0, 1]}]
    own = {"v": np.array(["a", "b", "c", None])}
    assert plain(sk.from_table(frame, by="k", categories=own)[1]) == [{"v": [2, 3, 1]}]


def test_an_encoded_key_is_static_and_first_dates_give_back_the_dates(table):
    days = [datetime.datetime(2024, 3, day) for day in (9, 5, 2)]
    found = sk.from_table(
        table({"k": ["y", "x", "y"], "t": days}), by="k", order_by="t", categories="k"
    )
    found = pickle.loads(pickle.dumps(found))
    assert plain(found.sequences) == [{"k": 1, "t": [0]}, {"k": 2, "t": [0, 7 * 86_400]}]
    assert found.first_dates["t"].astype("datetime64[us]").tolist() == days[1:]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (["a", "b"], {}, r"pass categories=\['v'\] when training"),
        ([1, 2], {"static": "v"}, "'v' is static, but differs between rows 1 and 0"),
        ([1, None], {"static": "v"}, "'v' is static, but differs"),
        ([[1], [1]], {"static": "v"}, "'v' is static, but holds arrays"),
        ([1, 1], {"static": "w"}, "no column 'w'"),
        ([1, 1], {"categories": "w"}, "no column 'w'"),
        (["a", "b"], {"categories": {"v": ["a"]}}, "'b' in row 1.*add None"),
        (["a", None], {"categories": {"v": ["a"]}}, "in row 1.*add None"),
        (["a", "b"], {"categories": {"v": ["a", "b", "a"]}}, "more than once"),
        (["a", "b"], {"categories": {"v": {"a", "b"}}}, "is a set. Pass a list"),
        (["a", "b"], {"categories": {"v": {"a": 1, "b": 0}}}, "is a dict. Pass a list"),
        (["a", "b"], {"categories": {"v"}}, "categories is a set. Pass a name or a list"),
        (["1", "2"], {"categories": {"v": [None, 1, 2]}}, "holds int and str"),
        ([[1], [1, 2]], {"categories": "v"}, "Column 'v' holds lists"),
        ([datetime.date(2024, 1, 1)] * 2, {"categories": "v"}, "text or"),
    ],
)
def test_a_bad_static_or_categorical_column_is_named(table, values, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sk.from_table(
            table({"k": [0, 0], "t": [1, 0], "v": values}), by="k", order_by="t", **options
        )
