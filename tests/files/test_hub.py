import json
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from intern_jax.errors import UserError
from intern_jax.files.hub import file_names, local_folder

FILES = {"config.json": b"{}", "model.safetensors": b"safe", "model.bin": b"pickle", "onnx/config.json": b"[]"}
COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Knows team/open and team/gated."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        if "team/open" not in path and "team/gated" not in path:
            return self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(c), "oid": sha1(c).hexdigest()} for n, c in FILES.items()]
            return self.reply(200, json.dumps(tree).encode())
        if path.startswith("/api/"):
            info = {"id": "team/open", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            return self.reply(200, json.dumps(info).encode())
        if "team/gated" in path:
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        content = FILES[path.split("/", 5)[5]]
        return self.reply(200, content, {"X-Repo-Commit": COMMIT, "ETag": sha1(content).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def disconnect(tmp_path, monkeypatch):
    """Points huggingface_hub at a hub of our own and an empty cache. Calling it takes that hub down."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    def stop():
        server.shutdown()
        server.server_close()

    yield stop
    stop()


def refusal(function, *arguments):
    with pytest.raises(UserError) as caught:
        function(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_local_folder_is_used_as_it_is(tmp_path, monkeypatch):
    (tmp_path / "model/sub").mkdir(parents=True)
    (tmp_path / "model/config.json").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    assert local_folder(tmp_path / "model", ["*.bin"]) == local_folder("~/model", []) == tmp_path / "model"
    assert file_names(tmp_path / "model") == ["config.json"]
    assert "is a file" in refusal(local_folder, tmp_path / "model/config.json", [])


def test_only_matching_top_level_files_are_downloaded(capsys):
    assert file_names("team/open") == ["config.json", "model.bin", "model.safetensors"]
    folder = local_folder("team/open", ["*.json"])
    assert [path.name for path in folder.iterdir()] == ["config.json"]
    assert (local_folder("team/open", ["*.safetensors"]) / "model.safetensors").read_bytes() == b"safe"
    capsys.readouterr()
    assert local_folder("team/open", ["*.json", "*.safetensors"]) == folder
    assert capsys.readouterr().err == ""


def test_the_cache_serves_without_a_network(disconnect):
    folder = local_folder("team/open", ["*.json", "*.safetensors"])
    disconnect()
    assert file_names("team/open") == ["config.json", "model.safetensors"]
    assert local_folder("team/open", ["*.json", "*.safetensors"]) == folder
    assert "the network" in refusal(local_folder, "team/other", ["*"])
    assert "the network" in refusal(file_names, "team/other")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("./runs/typo", "no such file or folder"),
        ("/no/such/folder", "no such file or folder"),
        ("", "is empty"),
        ("team/typo", "neither a local path nor a model"),
        ("team/gated", "gated model"),
    ],
)
def test_mistakes_get_one_line(source, cause):
    message = refusal(local_folder, source, ["*.json"])
    assert source in message
    assert cause in message
