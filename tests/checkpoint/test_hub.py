"""Tests loading models from the hub, against a fake hub on loopback that fails on request."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import tiny
from huggingface_hub import constants

from tpu_serve import LLM, CheckpointError
from tpu_serve.checkpoint.files import hub as hub_module
from tpu_serve.checkpoint.files.contents import download, read_contents
from tpu_serve.checkpoint.files.folder import Folder

NAME, COMMIT = "some/model", "a" * 40
INFO, LISTING, HEADER, WEIGHTS = "info", "listing", "header", "weights"
DROP, XET, STORAGE = "drop", "xet", "storage"


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files` as the hub does, after playing any `server.failures` for that kind of request."""

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        kind = LISTING if "/tree/" in path else INFO if path.startswith("/api/") else name
        if name == "model.safetensors":
            kind = HEADER if "Range" in self.headers else WEIGHTS
        if path.startswith(f"/{STORAGE}"):
            self.server.requests.append(STORAGE)
            return self.reply(503, {})
        if name == "xet-token":
            grant = {"X-Xet-Cas-Url": f"{self.server.url}/{STORAGE}", "X-Xet-Access-Token": "made-up"}
            return self.reply(200, grant | {"X-Xet-Token-Expiration": 2**33})
        self.server.requests.append(kind)
        failure = self.server.failures[kind].pop(0) if self.server.failures.get(kind) else None
        if failure == DROP:
            return
        if failure == XET:  # sends the client to a storage service, which is down
            xet = {"X-Xet-Hash": "b" * 64, "X-Xet-Refresh-Route": f"{self.server.url}/xet-token"}
            self.reply(200, {"X-Repo-Commit": COMMIT, "ETag": f'"{etag(files[name])}"'} | xet, files[name])
        elif failure:
            self.reply(*failure)
        elif kind == INFO:
            siblings = [dict(rfilename=file) for file in files]
            self.reply(200, {}, json.dumps(dict(id=NAME, sha=COMMIT, siblings=siblings)).encode())
        elif kind == LISTING:
            entries = [dict(type="file", path=file, size=len(data), oid=etag(data)) for file, data in files.items()]
            self.reply(200, {}, json.dumps(entries).encode())
        elif name not in files:
            self.reply(404, {"X-Error-Code": "EntryNotFound"})
        else:
            self.reply(200, {"X-Repo-Commit": COMMIT, "ETag": f'"{etag(files[name])}"'}, files[name])

    do_HEAD = do_POST = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def etag(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(qwen, tmp_path, monkeypatch):
    """Runs the fake hub. Its `delays` records the delays between retries, which are not really slept."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {file.name: file.read_bytes() for file in qwen.folder.iterdir()}
        server.failures, server.requests, server.delays = {}, [], []
        url = server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr(hub_module, "time", SimpleNamespace(sleep=server.delays.append))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetch():
    folder = Folder.find(NAME, None, None)
    read_contents(folder)
    download(folder)
    return folder


def test_a_model_starts_though_every_step_fails_once(hub, qwen):
    hub.failures = {INFO: [(429, {})], LISTING: [(503, {})], HEADER: [DROP], WEIGHTS: [(504, {})]}
    with LLM(NAME, dtype="float32", **tiny.SMALL) as llm:
        assert tiny.errors(qwen, llm, [5]).max() < 1e-4
    assert not any(hub.failures.values())


@pytest.mark.parametrize("step", [INFO, HEADER])
@pytest.mark.parametrize("failure", [(429, {}), (503, {}), DROP], ids=str)
def test_a_transient_failure_is_retried_with_backoff(hub, step, failure, caplog):
    hub.failures[step] = [failure] * 5
    assert (fetch().path / "model.safetensors").read_bytes() == hub.files["model.safetensors"]
    assert hub.delays == [1, 2, 4, 8, 16] and "is retried in 16 s" in caplog.text


def test_a_failure_of_the_xet_storage_is_retried_and_then_named(hub, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_BASE_DELAY", "1ms")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    hub.failures[WEIGHTS] = [XET] * 7
    with pytest.raises(CheckpointError, match=r"failed 6 times.*503"):
        fetch()
    assert (fetch().path / "model.safetensors").read_bytes() == hub.files["model.safetensors"]
    assert hub.delays == [1, 2, 4, 8, 16, 1] and STORAGE in hub.requests


def test_a_sixth_failure_is_the_last(hub):
    hub.failures[INFO] = [(503, {})] * 6
    with pytest.raises(CheckpointError, match=r"failed 6 times.*503"):
        fetch()


def test_retry_after_is_honoured_up_to_a_minute(hub):
    hub.failures[INFO] = [(429, {"Retry-After": asked}) for asked in ("59", "61", "soon")]
    fetch()
    assert hub.delays == [59, 60, 4]


def test_a_hub_that_cannot_be_reached_is_given_up_in_seconds(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(CheckpointError, match=r"there is no folder 'some/model'.*failed 3 times"):
        fetch()
    assert hub.delays == [1, 2]


@pytest.mark.parametrize(
    ("step", "status", "code", "token", "message"),
    [
        ("config.json", 401, "GatedRepo", None, "The model is gated: accept its terms on the hub, and set HF_TOKEN"),
        (HEADER, 403, "GatedRepo", "hf_made_up", "The model is gated.*HF_TOKEN.*the token that is in use has none"),
        (INFO, 401, "RepoNotFound", None, "private or gated, set HF_TOKEN"),
    ],
)
def test_a_gated_or_private_model_names_the_token(hub, monkeypatch, step, status, code, token, message):
    hub.failures[step] = [(status, {"X-Error-Code": code})] * 9
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(CheckpointError, match=message) as caught:
        fetch()
    assert hub.delays == [] and "hf_made_up" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("hf_quant_config.json", dict(quantization=dict(quant_algo="NVFP4")), "NVFP4"),
        ("adapter_config.json", dict(peft_type="LORA"), "some/model holds a LoRA"),
    ],
)
def test_a_side_file_on_the_hub_is_read_before_any_weight(hub, qwen_fp8, name, content, message):
    hub.files["model.safetensors"] = (qwen_fp8.folder / "model.safetensors").read_bytes()
    hub.files[name] = json.dumps(content).encode()
    with pytest.raises(CheckpointError, match=message):
        LLM(NAME, **tiny.SMALL)
    assert WEIGHTS not in hub.requests
