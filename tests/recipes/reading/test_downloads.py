"""``--data``, against a server on loopback."""

import functools
import hashlib
import http.server
import threading

import pytest

import seqkit as sk
from seqkit.recipes.errors import InputError
from seqkit.recipes.reading import downloads
from tests.recipes.reading.test_reading import acl_imdb  # noqa: F401

TEXT = b"a b\n" * 50


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """``serve(data_set, split=file)`` points a data set at files in ``tmp_path``."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path)
    server = http.server.HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    monkeypatch.setenv("SEQKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "DATA_SETS", {})

    def serve(data_set, **files):
        downloads.DATA_SETS[data_set] = [
            (
                f"http://127.0.0.1:{server.server_port}/{name}",
                hashlib.sha256((tmp_path / name).read_bytes()).hexdigest(),
            )
            for name in files.values()
        ]
        return asked

    (tmp_path / "text").write_bytes(TEXT)
    yield serve
    server.shutdown()
    server.server_close()


def fetch():
    return downloads.data_files("ptb", None, None, None, quiet=True)[0]


def test_a_file_is_fetched_once_and_again_if_the_cache_is_damaged(serve):
    asked = serve("ptb", train="text")
    assert (fetch().read_bytes(), fetch().read_bytes(), len(asked)) == (TEXT, TEXT, 1)
    fetch().write_text("cut")
    assert (fetch().read_bytes(), len(asked)) == (TEXT, 2)


def test_a_wrong_or_missing_file_is_refused_and_not_cached(serve, tmp_path):
    serve("ptb", train="text")
    (tmp_path / "text").write_text("another")
    with pytest.raises(InputError, match="does not have the SHA-256"):
        fetch()
    (tmp_path / "text").unlink()
    with pytest.raises(InputError, match=r"cannot be downloaded \(404\).*put it in .*cache"):
        fetch()
    assert list((tmp_path / "cache").iterdir()) == []


def test_a_cache_that_cannot_be_written_and_files_beside_data(serve, tmp_path, monkeypatch):
    serve("ptb", train="text")
    monkeypatch.setenv("SEQKIT_CACHE", str(tmp_path / "text" / "below"))
    with pytest.raises(InputError, match="SEQKIT_CACHE"):
        fetch()
    with pytest.raises(InputError, match="has its own files"):
        downloads.data_files("ptb", tmp_path, None, None, quiet=True)


@pytest.mark.usefixtures("acl_imdb", "with_optax")
def test_the_recipes_train_on_what_they_download(serve, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("seqkit.recipes.training.loop.fit", lambda task, params, *_: (params, {}))
    serve("imdb", train="aclImdb_v1.tar.gz")
    serve("ptb", train="text", dev="text", test="text")
    sk.recipes.train("sentiment", data="imdb", hidden_dim=8, emb_dim=8, stacked_num=1)
    sk.recipes.train("lm", data="ptb", hidden_dim=8)
    log = capsys.readouterr().err
    assert "Texts: 2 train, 2 dev, 4 test" in log
    assert "Tokens: 150 train, 150 dev, 150 test" in log
    assert {path.name for path in (tmp_path / "cache").iterdir()} == {"aclImdb_v1.tar.gz", "text"}
