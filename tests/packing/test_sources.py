"""Other libraries' data sets give the batches that a list would."""

import tracemalloc

import numpy as np
import pytest

import seqkit as sk
from tests.helpers import assert_close, lists

RNG = np.random.default_rng(0)
ROWS = [
    {"x": RNG.normal(size=(n, 2)).astype(np.float32), "y": i}
    for i, n in enumerate(RNG.integers(0, 9, 300))
]
COLUMNS = {"x": [row["x"].tolist() for row in ROWS], "y": [row["y"] for row in ROWS]}
SHAPE = {"rows": 4, "time": 8, "num_segments": 12}


class OnlyGetItem:
    def __getitem__(self, i):
        return ROWS[i]


class Sized(OnlyGetItem):
    def __len__(self):
        return len(ROWS)


def arrow(fixed=False):
    pa = pytest.importorskip("pyarrow")
    x = pa.array([[], *COLUMNS["x"]], pa.list_(pa.list_(pa.float32(), 2 if fixed else -1)))
    table = pa.table({"x": x[1:], "y": COLUMNS["y"]})
    return pa.concat_tables([table[:100], table[:0], table[100:]])


def hugging_face():
    datasets = pytest.importorskip("datasets")
    backwards = {name: column[::-1] for name, column in COLUMNS.items()}
    return datasets.Dataset.from_dict(backwards).select(range(len(ROWS))[::-1])


def with_text():
    return hugging_face().add_column("text", ["a"] * len(ROWS))


def torch_dataset(iterable):
    torch = pytest.importorskip("torch")

    def row(i):
        return {name: torch.as_tensor(value) for name, value in ROWS[i].items()}

    methods = (
        {"__iter__": lambda _: map(row, range(len(ROWS)))}
        if iterable
        else {"__getitem__": lambda _, i: row(i)}
    )
    base = torch.utils.data.IterableDataset if iterable else torch.utils.data.Dataset
    return type("Own", (base,), {**methods, "__len__": lambda _: len(ROWS)})()


SOURCES = {
    "getitem": OnlyGetItem,
    "sized": Sized,
    "arrow": arrow,
    "arrow_fixed": lambda: arrow(fixed=True),
    "record_batches": lambda: iter(arrow().to_batches(7)),
    "polars": lambda: pytest.importorskip("polars").from_arrow(arrow()),
    "hugging_face": hugging_face,
    "hugging_face_columns": lambda: with_text().with_format("numpy", ["x", "y"]),
    "hugging_face_transform": lambda: with_text().with_transform(lambda b: {n: b[n] for n in "xy"}),
    "hugging_face_iterable": lambda: hugging_face().to_iterable_dataset(),
    "grain": lambda: pytest.importorskip("grain").MapDataset.source(ROWS),
    "grain_iterable": lambda: (
        pytest.importorskip("grain").MapDataset.source(ROWS).to_iter_dataset()
    ),
    "torch": lambda: torch_dataset(False),
    "torch_iterable": lambda: torch_dataset(True),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_data_set_gives_the_batches_of_a_list(source):
    make, options = SOURCES[source], {**SHAPE, "seed": 0, "num_shards": 2}
    assert_close(list(sk.batches(make(), **options)), list(sk.batches(ROWS, **options)), 0)
    assert_close(list(sk.stream(make(), **SHAPE)), list(sk.stream(ROWS, **SHAPE)), 0)


def test_an_arrow_list_column_flat_or_nested():
    pa = pytest.importorskip("pyarrow")
    ((x, _),) = sk.batches(pa.array([[1, 2], [], [3]], pa.large_list(pa.int8())), rows=1, time=3)
    assert (lists(x), x.values.dtype) == ([[1, 2], [], [3]], np.int8)
    documents = [[[1, 2], [3]], [], [[4], [5]]]
    ((levels, _),) = sk.batches(pa.array(documents), rows=[1, 1], time=[4, 5])
    assert [[s.tolist() for s in text] for text in sk.unpack_nested(levels)] == documents


def test_what_grain_filters_out_is_left_out():
    data = pytest.importorskip("grain").MapDataset.source(ROWS).filter(lambda row: row["y"] % 2)
    for batches in (sk.batches(data, **SHAPE), sk.stream(data, **SHAPE, seed=0)):
        labels = np.concatenate([batch[0]["y"][batch[1] >= 0] for batch in batches])
        assert sorted(labels) == list(range(1, len(ROWS), 2))


@pytest.mark.parametrize("form", [lambda a: a, list], ids=["array", "list"])
def test_memory_mapped_arrays_are_not_loaded(tmp_path, form):
    np.save(tmp_path / "a.npy", np.arange(8000 * 1000, dtype=np.int32).reshape(8000, 1000))
    data = form(np.load(tmp_path / "a.npy", mmap_mode="r"))
    for function, options in ((sk.batches, {}), (sk.stream, {"buffer": 4})):
        tracemalloc.start()
        x, index, *_ = next(function(data, rows=4, time=1000, seed=0, **options))
        assert tracemalloc.get_traced_memory()[1] < 8000 * 1000  # A quarter of the file.
        tracemalloc.stop()
        assert lists(x) == [data[i].tolist() for i in index[index >= 0]]


def test_bad_data_sets_are_named():
    pa, pandas = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    lengths = iter([1, 2])
    cropped = type(
        "Cropped", (), {"__len__": lambda _: 1, "__getitem__": lambda *_: [0] * next(lengths)}
    )
    for data, message in [
        (with_text(), "Column 'text' holds string.*token ids"),
        (pa.array([[1], None]), r"sequences\[1\] is a NoneType"),
        (pandas.DataFrame({"x": [1]}), "is a DataFrame.*sk.from_table"),
        (cropped(), "another length.*sk.stream"),
        (pa.array([[1]] * 400 + [[1] * 9]), r"sequences\[400\] has 9 steps"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            list(sk.batches(data, **SHAPE))
