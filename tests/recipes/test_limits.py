"""The limits on input, scaled down, and archives that must not be trusted."""

import gzip
import io
import tarfile

import pytest

from seqkit.recipes.errors import InputError
from seqkit.recipes.reading import files
from seqkit.recipes.reading.labelled import read_labelled


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    for name, size in {"_BLOCK": 16, "MAX_LINE": 100, "MAX_BYTES": 30_000}.items():
        monkeypatch.setattr(files, name, size)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("lead", range(0, 18, 3))
def test_a_line_may_reach_the_limit_but_not_pass_it(tmp_path, end, lead):
    path = tmp_path / "text"
    path.write_bytes(end.join(["a" * lead, "b" * 100, "c"]).encode())
    assert len(files.read_lines(path)) == 3
    path.write_bytes(end.join(["a" * lead, "b" * 101, "c"]).encode())
    with pytest.raises(InputError, match="line 2: is longer than"):
        files.read_lines(path)


@pytest.mark.parametrize(("unit", "message"), [(b"a\n", "holds more than"), (b"aa", "is longer")])
def test_a_bomb_is_refused_before_its_end_is_reached(tmp_path, unit, message):
    (tmp_path / "bomb").write_bytes(gzip.compress(unit * 10**6)[:-20])
    with pytest.raises(InputError, match=message):
        read_labelled(tmp_path / "bomb")


def archive(path, members):
    with tarfile.open(path, "w:gz") as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.SYMTYPE, content, b""
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def test_an_archive_is_read_in_place_and_its_links_are_not_followed(tmp_path):
    (tmp_path / "private").write_text("private")
    members = {"a/1.txt": b"one", "a/2.txt": str(tmp_path / "private"), "../b/3.txt": b"out"}
    path = archive(tmp_path / "data.tgz", members)
    assert [item.text for item in read_labelled(path)] == ["one"]
    assert {p.name for p in tmp_path.rglob("*")} == {"private", "data.tgz"}


@pytest.mark.parametrize(
    ("members", "message"),
    [({"a/1.txt": b"x" * 101}, r"a/1\.txt: is longer"), ({"other": bytes(40_000)}, "more than")],
)
def test_the_limits_hold_in_archives(tmp_path, members, message):
    with pytest.raises(InputError, match=message):
        read_labelled(archive(tmp_path / "data.tgz", members))


def test_an_archive_that_is_cut_short_is_refused(tmp_path):
    path = archive(tmp_path / "data.tgz", {f"a/{i}.txt": b"text" for i in range(9)})
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(InputError, match="cut short"):
        read_labelled(path)
