"""Runs the real hub client against a mock of the hub on the loopback interface."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import safetensors.numpy
from huggingface_hub import constants

import kshot_jax as ks
from kshot_jax.backbones import checkpoint
from kshot_jax.backbones.registry import load_backbone
from kshot_jax.photos.backbone_identity import get_backbone_identity, load_matching_backbone

REPOSITORY = "owner/model"
OLD_COMMIT = "a" * 40
NEW_COMMIT = "b" * 40


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        repository, _, rest = self.path.lstrip("/").partition("/resolve/")
        revision, _, filename = rest.partition("/")
        commit = hub.main_commit if revision == "main" else revision
        hub.requested_files.append(filename)
        if hub.drops_connections:
            return
        if hub.failures.get(filename):
            self.send_failure(*hub.failures[filename].pop())
        elif repository != REPOSITORY:
            self.send_failure(404, "RepoNotFound")
        elif commit not in hub.directories:
            self.send_failure(404, "RevisionNotFound")
        elif not (hub.directories[commit] / filename).is_file():
            self.send_failure(404, "EntryNotFound")
        else:
            content = (hub.directories[commit] / filename).read_bytes()
            self.send_content(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, content)

    do_HEAD = do_GET

    def send_failure(self, status, error_code):
        self.send_content(status, {"X-Error-Code": error_code} if self.server.sends_error_codes else {})

    def send_content(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path, checkpoints):
    """Serves the tiny SigLIP as REPOSITORY at OLD_COMMIT, to a client with an empty cache."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.directories = {OLD_COMMIT: checkpoints / "siglip"}
    server.main_commit = OLD_COMMIT
    server.failures = {}
    server.requested_files = []
    server.sends_error_codes = True
    server.drops_connections = False
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda seconds: None))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def publish_new_weights(hub, copy_checkpoint):
    def publish():
        directory = copy_checkpoint("siglip")
        tensors = safetensors.numpy.load_file(directory / "model.safetensors")
        safetensors.numpy.save_file({name: 2 * x for name, x in tensors.items()}, directory / "model.safetensors")
        hub.directories[NEW_COMMIT] = directory
        hub.main_commit = NEW_COMMIT

    return publish


@pytest.mark.parametrize("sends_error_codes", [True, False])
@pytest.mark.parametrize("model_type", ["siglip", "dinov2"])  # One weights file, and shards.
def test_load_backbone_downloads_once(hub, checkpoints, capsys, model_type, sends_error_codes):
    hub.directories[OLD_COMMIT] = checkpoints / model_type
    hub.sends_error_codes = sends_error_codes
    assert load_backbone(REPOSITORY).fingerprint == load_backbone(checkpoints / model_type).fingerprint
    assert f"Downloading {REPOSITORY} (0 MB)" in capsys.readouterr().err
    assert ("model.safetensors.index.json" in hub.requested_files) == (model_type == "dinov2")
    assert ("tokenizer.json" in hub.requested_files) == (model_type == "siglip")
    hub.requested_files.clear()
    load_backbone(REPOSITORY)
    assert hub.requested_files == []
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("filename", ["config.json", "model.safetensors", "tokenizer.json"])
def test_load_backbone_retries_after_503(hub, filename):
    hub.failures[filename] = [(503, "")] * 2
    assert load_backbone(REPOSITORY).commit == OLD_COMMIT
    assert hub.failures[filename] == []


@pytest.mark.parametrize(
    ("status", "error_code", "message"),
    [
        (401, "GatedRepo", "is gated.*hf auth login"),
        (403, "GatedRepo", "is gated"),
        (403, "", "denied access.*HTTP 403"),
        (503, "", "returned HTTP 503 for model.safetensors"),
    ],
)
def test_load_backbone_names_http_failure(hub, status, error_code, message):
    hub.failures["model.safetensors"] = [(status, error_code)] * 20
    with pytest.raises(ks.InputError, match=message):
        load_backbone(REPOSITORY)


@pytest.mark.parametrize("sends_error_codes", [True, False])
def test_load_backbone_names_misspelled_repository(hub, sends_error_codes):
    hub.sends_error_codes = sends_error_codes
    with pytest.raises(ks.InputError, match="'owner/modle'.*not found.*Check the spelling"):
        load_backbone("owner/modle")


def test_load_backbone_names_missing_path(hub, tmp_path):
    with pytest.raises(ks.InputError, match="no such file or directory"):
        load_backbone(tmp_path / "missing")
    assert hub.requested_files == []


def test_load_backbone_names_unwritable_cache(hub, tmp_path):
    (tmp_path / "hub").write_text("A regular file is unwritable as a directory, even for root.")
    with pytest.raises(ks.InputError, match="cache directory .* is not writable.*HF_HUB_CACHE"):
        load_backbone(REPOSITORY)


def test_load_backbone_names_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    huggingface_hub.close_session()
    with pytest.raises(ks.InputError, match="HF_HUB_OFFLINE is set"):
        load_backbone(REPOSITORY)


def test_load_backbone_names_connection_failure(hub):
    hub.drops_connections = True
    with pytest.raises(ks.InputError, match="Check the network connection"):
        load_backbone(REPOSITORY)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"model_type": "vit"}, "got 'vit'"), ({"model_type": None}, "got None"), ({"use_swiglu_ffn": True}, "SwiGLU")],
)
def test_load_backbone_rejects_architecture_before_downloading_weights(hub, copy_checkpoint, changes, message):
    config_path = copy_checkpoint("dinov2") / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | changes))
    hub.directories[OLD_COMMIT] = config_path.parent
    with pytest.raises(ks.InputError, match=message):
        load_backbone(REPOSITORY)
    assert set(hub.requested_files) - {""} == {"config.json"}


def test_load_backbone_works_offline_after_main_ref_moves(hub, publish_new_weights):
    load_backbone(REPOSITORY)
    publish_new_weights()
    huggingface_hub.hf_hub_download(REPOSITORY, "config.json")
    hub.drops_connections = True
    assert load_backbone(REPOSITORY).commit == OLD_COMMIT


def test_load_backbone_uses_pinned_commit(hub, publish_new_weights, monkeypatch):
    monkeypatch.setitem(checkpoint.PINNED_COMMITS, REPOSITORY, OLD_COMMIT)
    publish_new_weights()
    assert load_backbone(REPOSITORY).commit == OLD_COMMIT


def test_load_model_downloads_recorded_commit(hub, publish_new_weights, write_photos, tmp_path):
    photos = write_photos(tmp_path / "photos", ["tea", "milk"], 1)
    ks.save_model(ks.fit_photos(photos, backbone=REPOSITORY), tmp_path / "model.kshot")
    publish_new_weights()
    shutil.rmtree(tmp_path / "hub")
    assert load_backbone(REPOSITORY).commit == NEW_COMMIT
    predictions = ks.predict_photos(ks.load_model(tmp_path / "model.kshot"), photos)
    assert [row["label"] for row in predictions] == ["milk", "tea"]


def test_load_matching_backbone_finds_cached_commit_when_none_is_recorded(hub, publish_new_weights):
    identity = get_backbone_identity(load_backbone(REPOSITORY))
    del identity["commit"]  # As in the files of release 0.2.0.
    publish_new_weights()
    for filename in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(REPOSITORY, filename)
    assert load_matching_backbone(identity, "model").commit == OLD_COMMIT


def test_load_matching_backbone_accepts_equal_weights_when_commit_is_gone(hub):
    identity = get_backbone_identity(load_backbone(REPOSITORY)) | {"commit": NEW_COMMIT}
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert load_matching_backbone(identity, "model").commit == OLD_COMMIT
