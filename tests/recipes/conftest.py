import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Works in a copy of the newest format's fixtures: three saved runs, and their data."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_1", tmp_path / "work"))
