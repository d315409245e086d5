"""Hub models, through the hub's own client: from a repository on loopback, and from its cache."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlparse

import pytest
from huggingface_hub import constants

from api.text_fixtures import save_sentencepiece
from trtstack_builder import BuildOptions
from trtstack_builder.pipeline.build import preview_build

NAME, COMMIT = "some/model", "a" * 40


class Repository(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        path, folder = urlparse(self.path).path, self.server.folder
        if "/resolve/" in path:
            body = (folder / path.rpartition("/")[2]).read_bytes()
        elif "/tree/" in path:
            files = [(p.name, p.read_bytes()) for p in folder.iterdir()]
            entries = [
                {"type": "file", "path": name, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                for name, b in files
            ]
            body = json.dumps(entries).encode()
        else:
            body = json.dumps({"id": NAME, "sha": COMMIT}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body


@pytest.fixture
def hub(tiny_llama, copy_of, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Repository) as server:
        server.folder = save_sentencepiece(copy_of(tiny_llama))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        cache = tmp_path / "cache" / "models--some--model"

        def go_offline(*, keeps_listing):
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
            if not keeps_listing:  # as in a cache that was filled a file at a time
                shutil.rmtree(cache / "trees")
                monkeypatch.setattr("huggingface_hub._tree_cache._IN_MEMORY_TREE_CACHE", {})

        snapshot = cache / "snapshots" / COMMIT
        yield SimpleNamespace(folder=server.folder, snapshot=snapshot, go_offline=go_offline)
        server.shutdown()


def test_only_what_is_needed_is_fetched_and_the_weights_last(hub, build, tmp_path):
    (hub.folder / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "b.safetensors"}}'
    )
    (hub.folder / "tokenizer.model").touch()
    small = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    preview_build(NAME, tmp_path / "engine", BuildOptions())
    assert {path.name for path in hub.snapshot.iterdir()} == small
    build(NAME)
    assert {path.name for path in hub.snapshot.iterdir()} == small | {"model.safetensors"}


def test_pickles_are_not_fetched(hub, refusal):
    weights = (hub.folder / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    assert "Pickled weights (pytorch_model.bin)" in refusal(NAME)
    assert not (hub.snapshot / weights.name).exists()


@pytest.mark.parametrize("keeps_listing", [True, False])
@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_file_that_the_cache_lacks_offline(name, keeps_listing, hub, build, refusal):
    build(NAME)
    hub.go_offline(keeps_listing=keeps_listing)
    build(NAME)
    (hub.snapshot / name).unlink()
    message = refusal(NAME)
    assert "cannot fetch" in message and name in message and "ickle" not in message


def test_a_file_that_the_model_may_not_have_is_named(hub, build):
    build(NAME)
    hub.go_offline(keeps_listing=False)
    (hub.snapshot / "generation_config.json").unlink()
    assert any("cache lacks generation_config.json" in notice for notice in build(NAME).notices)


def test_a_tokenizer_from_the_hub(hub, tiny_checkpoint, build):
    engine = build(tiny_checkpoint("llama", vocab_size=400), tokenizer=NAME).path
    assert (engine / "tokenizer.json").read_text() == (hub.folder / "tokenizer.json").read_text()
    assert not (hub.snapshot / "model.safetensors").exists()
