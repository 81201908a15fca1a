"""Loading by name, and saving later, while the hub fails or changes."""

import shutil
import threading

import pytest

import seqkit as sk
from seqkit.interop.pretrained import source
from tests.helpers import assert_close
from tests.interop.pretrained import models
from tests.interop.pretrained.hub import NAME, Hub

client = pytest.importorskip("huggingface_hub")
constants = pytest.importorskip("huggingface_hub.constants")
hf_api = pytest.importorskip("huggingface_hub.hf_api")
load, save = sk.interop.load_pretrained, sk.interop.save_pretrained
COMPANIONS = {"tokenizer.json": b"first", "additional_chat_templates/tools.jinja": b"tools"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    models.make("llama", num_hidden_layers=1).save_pretrained(folder, max_shard_size=8000)
    unwanted = {"hf_token.json": b"private", "model.fp16.safetensors": b"large"}
    return {path.name: path.read_bytes() for path in folder.iterdir()} | COMPANIONS | unwanted


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    with Hub() as hub:
        hub.push(files)
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client's waits to retry.
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
        source._LOADED.clear()


def assert_saved(folder, model, tokenizer=b"first"):
    assert_close(load(folder), model, 0)
    for name, data in (COMPANIONS | {"tokenizer.json": tokenizer}).items():
        assert (folder / name).read_bytes() == data


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize("failure", ["offline", "503"])
def test_saving_needs_no_network(hub, tmp_path, monkeypatch, failure, restarted):
    model = load(NAME)
    assert not [path for path in hub.requests if "hf_token" in path or "fp16" in path]
    hub.status = lambda path: 503
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", failure == "offline")
    if restarted:
        source._LOADED.clear()
    save(model, tmp_path / "new", like=NAME)
    assert_saved(tmp_path / "new", model)
    assert_close(load(NAME), model, 0)


def test_saving_uses_the_commit_that_was_loaded(hub, files, tmp_path):
    model = load(NAME)
    hub.push(files | {"tokenizer.json": b"second"})
    client.snapshot_download(NAME)  # Another program moves main in the shared cache too.
    hub.requests.clear()
    save(model, tmp_path / "new", like=NAME)
    assert_saved(tmp_path / "new", model)
    assert not [path for path in hub.requests if "/resolve/" in path]

    shutil.rmtree(tmp_path / "cache")
    save(model, tmp_path / "again", like=NAME)
    assert_saved(tmp_path / "again", model)


def test_a_branch_that_moves_during_loading(hub, files, tmp_path):
    def move(path):
        if path.endswith("/config.json"):
            hub.push({"config.json": files["config.json"], "tokenizer.json": b"second"})

    hub.status = move
    save(model := load(NAME), tmp_path / "new", like=NAME)
    assert_saved(tmp_path / "new", model)


def test_revisions(hub, files, tmp_path):
    first = hub.refs["main"]
    hub.push(files | {"tokenizer.json": b"second"}, ref="v2")
    save(model := load(NAME, revision="v2"), tmp_path / "tag", like=NAME)
    assert_saved(tmp_path / "tag", model, b"second")
    load(NAME)
    with pytest.raises(ValueError, match=f"Several commits.*{first}"):
        save(model, tmp_path / "unclear", like=NAME)
    for revision, tokenizer in [("v2", b"second"), (first, b"first")]:
        save(model, tmp_path / revision, like=NAME, revision=revision)
        assert_saved(tmp_path / revision, model, tokenizer)
    with pytest.raises(FileNotFoundError, match="Check the name, the revision"):
        load(NAME, revision="v3")


@pytest.mark.parametrize(
    ("failing", "status"), [("", 503), ("", 401), (".safetensors", 503), ("tokenizer.json", 503)]
)
def test_a_failure_of_the_hub_is_reported_when_loading(hub, failing, status):
    hub.status = lambda path: status if path.endswith(failing) else None
    with pytest.raises(FileNotFoundError, match="downloading it from the hub failed"):
        load(NAME)
    hub.status = lambda path: None
    load(NAME)


def test_offline_a_cache_without_the_tokenizer_loads_but_saves_no_partial_folder(
    hub, tmp_path, monkeypatch
):
    folder = client.snapshot_download(NAME, allow_patterns=["config.json", "model*"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="HF_HUB_OFFLINE is set"):
        model = load(NAME)
    with pytest.raises(FileNotFoundError, match="from the hub failed"):
        save(model, tmp_path / "new", like=NAME)
    save(model, tmp_path / "new", like=folder)
