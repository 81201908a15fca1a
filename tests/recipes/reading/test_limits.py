"""The limits on input, scaled down."""

import gzip

import pytest

from seqkit.recipes.errors import InputError
from seqkit.recipes.reading import limits, lines
from seqkit.recipes.reading.labelled import read_labelled


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE", 100)
    monkeypatch.setattr(limits, "MAX_BYTES", 30_000)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_line_may_reach_the_limit_but_not_pass_it(tmp_path, end):
    path = tmp_path / "text"
    path.write_bytes(end.join(["a", "b" * 100, "c"]).encode())
    assert len(lines.read_lines(path)[1]) == 3
    path.write_bytes(end.join(["a", "b" * 101, "c"]).encode())
    with pytest.raises(InputError, match="line 2: is longer than"):
        lines.read_lines(path)


@pytest.mark.parametrize("unit", [b"a\n", b"aa"])
def test_a_bomb_is_refused_before_its_end_is_reached(tmp_path, unit):
    (tmp_path / "bomb").write_bytes(gzip.compress(unit * 10**6)[:-20])
    with pytest.raises(InputError, match="holds more than"):
        read_labelled(tmp_path / "bomb")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"a/1.txt": b"x" * 101, "b/1.txt": b""}, r"a/1\.txt: is longer"),
        ({"one.csv": b"x" * 101}, r"one\.csv, line 1: is longer"),
        ({"one.csv.gz": gzip.compress(b"a\n" * 20_000)}, "more than"),
        ({"other": bytes(40_000)}, "more than"),
    ],
)
def test_the_limits_hold_in_archives(archive, members, message):
    with pytest.raises(InputError, match=message):
        read_labelled(archive(members))
