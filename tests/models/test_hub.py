"""Downloads, by the real client from a small hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lahar import Model
from support import llama_cpp
from support.models import folder_to_gguf, tiny_checkpoint

COMMIT = "c" * 40
OPEN_EACH = """
import sys
from lahar.protocol.errors import ModelError
from lahar.models import Model

for source in sys.argv[1:]:
    try:
        model = Model(source)
        print(model.name, len(model.weights), model.tokenizer.decode([262]))
    except ModelError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")
        repo, action = self.server.root / parts[2], parts[3]
        if parts[2] == "gated":
            self.reply(403, {"X-Error-Code": "GatedRepo"})
        elif not repo.exists():
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif action == "tree":
            files = [
                {"type": "file", "path": str(f.relative_to(repo)), "size": 1, "oid": COMMIT}
                for f in repo.rglob("*.*")
            ]
            self.reply(200, {}, json.dumps(files).encode())
        elif (file := repo.joinpath(*parts[5:])).exists():
            if self.command == "GET":
                self.server.downloads.append(f"{repo.name}/{file.name}")
            data = file.read_bytes()
            self.reply(200, {"ETag": hashlib.sha256(data).hexdigest()}, data)
        else:
            self.reply(404, {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {
            "X-Repo-Commit": COMMIT,
            "Content-Length": len(body),
            **headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        self.server.requests += 1


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.downloads, server.requests = tmp_path / "hub", [], 0
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def open_each(hub, *sources, **settings):
    """In a process of its own, because huggingface_hub reads its settings on import."""
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("HF_")},
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(hub.root.parent / "home"),
        "LAHAR_CACHE": str(hub.root.parent / "cache"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
        **settings,
    }
    command = [sys.executable, "-c", OPEN_EACH, *sources]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    whole = tiny_checkpoint(hub.root / "whole")
    (whole / "consolidated.safetensors").touch()
    sharded = tiny_checkpoint(hub.root / "sharded")
    (sharded / "model.safetensors").rename(sharded / "1.safetensors")
    (sharded / "model.safetensors.index.json").write_text('{"weight_map": {"a": "1.safetensors"}}')
    (hub.root / "gguf").mkdir()
    for name in ("m-BF16.gguf", "mmproj-F16.gguf", "model-name.F16.gguf"):
        folder_to_gguf(whole, hub.root / "gguf" / name)

    sources = ["acme/whole", "acme/sharded", "acme/gguf:f16"]
    opened = [f"{source} 30  the" for source in sources]
    assert open_each(hub, *sources) == opened
    assert [name for name in hub.downloads if not name.endswith(".json")] == [
        "whole/model.safetensors",
        "sharded/1.safetensors",
        "gguf/model-name.F16.gguf",
    ]
    hub.requests = 0
    assert open_each(hub, *sources) == opened
    assert hub.requests == 0
    *cached, folder, file = open_each(
        hub, *sources, "acme/new", "acme/gguf:Q8_0", HF_HUB_OFFLINE="1"
    )
    assert cached == opened
    assert "cannot be reached" in folder
    assert "cannot be reached" in file
    # As if another program had filled Hugging Face's cache.
    unused = str(hub.root.parent / "unused")
    assert open_each(hub, *sources, HF_HUB_OFFLINE="1", LAHAR_CACHE=unused) == opened


def test_a_split_gguf_is_fetched_whole_and_mended(hub, tmp_path):
    whole = folder_to_gguf(tiny_checkpoint(tmp_path / "tiny"), tmp_path / "whole.gguf")
    for repo in ("split", "broken"):
        (hub.root / repo / "F16").mkdir(parents=True)
        stem = hub.root / repo / "F16" / "m-F16"
        llama_cpp.run("llama-gguf-split", "--split-max-tensors", 20, whole, stem)
    second = "F16/m-F16-00002-of-00002.gguf"
    (hub.root / "broken" / second).unlink()
    opened = "acme/split:F16 30  the"
    assert open_each(hub, "acme/split:F16", "acme/broken:F16") == [
        opened,
        f"the repository acme/broken lacks the file {second}",
    ]
    assert open_each(hub, "acme/split:F16", HF_HUB_OFFLINE="1") == [opened]
    # As after a download that was interrupted.
    (tmp_path / "home/hub/models--acme--split/snapshots" / COMMIT / second).unlink()
    assert open_each(hub, "acme/split:F16") == [opened]


def test_a_folder_in_the_cache_opens_as_a_path(hub, tmp_path):
    expected = Model(tiny_checkpoint(hub.root / "whole")).weights.keys()
    open_each(hub, "acme/whole")
    cached = tmp_path / "home/hub/models--acme--whole"
    assert (cached / "snapshots" / COMMIT / "model.safetensors").is_symlink()
    assert Model(cached).weights.keys() == expected
    assert Model(cached / "snapshots" / COMMIT).weights.keys() == expected


def test_failures_name_the_cause(hub):
    tiny_checkpoint(hub.root / "mamba", model_type="mamba")
    (hub.root / "gguf").mkdir()
    (hub.root / "gguf" / "m-Q8_0.gguf").touch()
    complaints = {
        "acme/typo": "not a local file or folder, and Hugging Face has no such model",
        "acme/gated": "is gated",
        "acme/mamba": "'mamba' is not supported",
        "acme/gguf": "use acme/gguf:Q4_K_M",
        "acme/gguf:Q4_0": "its GGUF files: m-Q8_0.gguf",
    }
    for message, complaint in zip(open_each(hub, *complaints), complaints.values(), strict=True):
        assert complaint in message
    assert hub.downloads == ["mamba/config.json"]
