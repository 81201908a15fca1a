import io
import shutil
import stat
import tarfile
import zipfile
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Works in a copy of the first format's fixtures: saved runs, and their data."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_1", tmp_path / "work"))


@pytest.fixture(params=["tgz", "zip"])
def archive(request, tmp_path):
    """Writes ``{name: content}`` as an archive. A ``Path`` as content makes a link."""

    def as_tar(path, members):
        with tarfile.open(path, "w:gz") as file:
            for name, content in members.items():
                info = tarfile.TarInfo(name)
                if isinstance(content, Path):
                    info.type, info.linkname, content = tarfile.SYMTYPE, str(content), b""
                info.size = len(content)
                file.addfile(info, io.BytesIO(content))

    def as_zip(path, members):
        with zipfile.ZipFile(path, "w") as file:
            for name, content in members.items():
                info = zipfile.ZipInfo(name)
                if isinstance(content, Path):
                    info.external_attr, content = stat.S_IFLNK << 16, str(content)
                file.writestr(info, content, zipfile.ZIP_DEFLATED)

    def write(members):
        path = tmp_path / f"data.{request.param}"
        (as_zip if request.param == "zip" else as_tar)(path, members)
        return path

    return write


@pytest.fixture
def save(tmp_path):
    def save(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save
