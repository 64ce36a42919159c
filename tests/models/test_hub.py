"""Downloads, by the real client from a small hub on loopback."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from lahar import Model
from lahar.models.gguf_names import meant_by
from support import llama_cpp
from support.commands import lahar, output
from support.models import folder_to_gguf, read_safetensors, tiny_checkpoint, write_safetensors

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
PLAN_EACH = """
import sys
from support.commands import lahar

for source in sys.argv[1:]:
    done = lahar("plan", source, "--config=gpu.toml", "--workers=0", "--json")
    print((done.stdout or done.stderr).strip())
"""
ONE_GPU = '[[hypothetical]]\nname = "gpu"\nmemory = "24GiB"\nbandwidth_gbps = 900\n'
TOKEN_REFUSED = "Please enable access to public gated repositories in your token's settings"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")
        repo, action = self.server.root / parts[2], parts[3]
        if parts[2] == "gated":
            self.reply(403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Awaiting a review"})
        elif parts[2] == "unlisted" or (parts[2] == "forbidden" and action != "tree"):
            self.reply(403, {"X-Error-Message": TOKEN_REFUSED})
        elif not repo.exists():
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif action == "tree":
            files = [
                {"type": "file", "path": str(f.relative_to(repo)), "size": 1, "oid": COMMIT}
                for f in repo.rglob("*.*")
            ]
            self.reply(200, {}, json.dumps(files).encode())
        elif (file := repo.joinpath(*parts[5:])).exists():
            self.send_file(repo, file)
        else:
            self.reply(404, {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def send_file(self, repo, file):
        data = file.read_bytes()
        headers = {"ETag": hashlib.sha256(data).hexdigest()}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and repo.name != "rangeless":
            first, last = map(int, wanted.groups())
            self.server.ranged_bytes += last + 1 - first
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            self.reply(206, headers, data[first : last + 1])
            return
        if self.command == "GET" and not wanted:
            self.server.downloads.append(f"{repo.name}/{file.name}")
        self.reply(200, headers, data)

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {
            "X-Repo-Commit": COMMIT,
            "Content-Length": len(body),
            **headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        self.server.requests += 1


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.downloads, server.requests = tmp_path / "hub", [], 0
        server.ranged_bytes = 0
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def open_each(hub, *sources, script=OPEN_EACH, **settings):
    """In a process of its own, because huggingface_hub reads its settings on import."""
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("HF_")},
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(hub.root.parent / "home"),
        "LAHAR_CACHE": str(hub.root.parent / "cache"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "NO_PROXY": "127.0.0.1",
        **settings,
    }
    command = [sys.executable, "-c", script, *sources]
    done = subprocess.run(
        command, env=environment, cwd=hub.root.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def add_gguf(hub, name, folder, **options):
    (hub.root / name).parent.mkdir(parents=True, exist_ok=True)
    return folder_to_gguf(folder, hub.root / name, **options)


def weights_downloaded(hub):
    return [name for name in hub.downloads if not name.endswith(".json")]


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
    assert weights_downloaded(hub) == [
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


@pytest.mark.full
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
    assert not any(name.startswith("broken") for name in hub.downloads)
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
    (hub.root / "gguf" / "mmproj-Q4_0.gguf").touch()
    (tiny_checkpoint(hub.root / "forbidden") / "m-Q8_0.gguf").touch()
    complaints = {
        "acme/typo": "not a local file or folder, and Hugging Face has no such model",
        "acme/gated": "is gated",
        "acme/gated:Q8_0": "403: Awaiting a review",
        "acme/forbidden": f"403: {TOKEN_REFUSED}",
        "acme/forbidden:Q8_0": f"403: {TOKEN_REFUSED}",
        "acme/unlisted": f"403: {TOKEN_REFUSED}",
        "acme/mamba": "'mamba' is not supported",
        "acme/gguf": "use acme/gguf:Q4_K_M",
        "acme/gguf:Q4_0": "its GGUF files: m-Q8_0.gguf",
    }
    for message, complaint in zip(open_each(hub, *complaints), complaints.values(), strict=True):
        assert complaint in message
    assert hub.downloads == ["mamba/config.json"]


@pytest.mark.parametrize(
    ("quant", "names", "meant"),
    [
        ("Q6_K", "m-UD-Q6_K model-of-a-longer-name-Q6_K", "model-of-a-longer-name-Q6_K"),
        ("ud-q6_k", "m-Q6_K m-UD-Q6_K", "m-UD-Q6_K"),
        ("Q4_K_XL", "m-Q4_K_M m-UD-Q4_K_XL", "m-UD-Q4_K_XL"),
        ("Q4_K", "m-Q4_K_M m-IQ4_K", None),
        ("Q8_0", "mtp-m-Q8_0 a-longer-name-Q8_0", "a-longer-name-Q8_0"),
        ("Q8_0", "mtp-m-Q8_0 MTP/m-Q8_0 eagle3-m-Q8_0 m-Q8_0-MTP", None),
        ("Q8_0", "m-MTP-Q8_0 m-MTP-Q4_0", "m-MTP-Q8_0"),
        ("F16", "mmproj-F16 m.mmproj-f16 m-BF16 imatrix-F16", None),
        ("imatrix", "imatrix m.imatrix", None),
        ("Q4_0-imatrix", "m.imatrix m-Q4_0-imatrix", "m-Q4_0-imatrix"),
        (
            "Q8_0",
            "Q8_0/m-Q8_0-00002-of-00002 Q8_0/m-Q8_0-00001-of-00002",
            "Q8_0/m-Q8_0-00001-of-00002",
        ),
        ("Q8_0", "m-Q8_0-00001-of-00002 m-Q8_0", "m-Q8_0"),
    ],
)
def test_the_file_that_a_name_means(quant, names, meant):
    files = [f"{name}.gguf" for name in names.split()]
    assert meant_by(quant, files) == meant_by(quant, files[::-1]) == (meant and f"{meant}.gguf")


@pytest.mark.full
def test_a_cached_file_does_not_stand_in_for_another(hub, tmp_path):
    """The model has three layers, and so 30 weights. The others have one, and 12."""
    add_gguf(hub, "gguf/m-Q6_K.gguf", model := tiny_checkpoint(tmp_path / "model"))
    add_gguf(hub, "gguf/m-Q8_0.gguf", model)
    other = tiny_checkpoint(tmp_path / "other", num_hidden_layers=1)
    for name in ("m-UD-Q6_K", "m-UD-Q4_K_XL"):
        add_gguf(hub, f"gguf/{name}.gguf", other)

    def weight_counts(*quants, **settings):
        lines = open_each(hub, *(f"acme/gguf:{quant}" for quant in quants), **settings)
        return [None if "cannot be reached" in line else int(line.split()[1]) for line in lines]

    assert weight_counts("UD-Q6_K", "Q4_K_XL") == [12, 12]
    snapshot = tmp_path / "home/hub/models--acme--gguf/snapshots" / COMMIT
    shutil.copy(add_gguf(hub, "gguf/mtp-m-Q8_0.gguf", other), snapshot)
    assert weight_counts("Q6_K", "Q8_0", "Q4_K_XL", HF_HUB_OFFLINE="1") == [None, None, 12]
    assert weight_counts("Q6_K", "Q8_0", "UD-Q6_K") == [30, 30, 12]


def test_of_several_snapshots_that_of_main_is_used(hub, tmp_path):
    cached = tmp_path / "home/hub/models--acme--m"
    for commit, layers in {"a" * 40: 1, COMMIT: 3, "e" * 40: 2}.items():
        folder = tiny_checkpoint(cached / "snapshots" / commit, num_hidden_layers=layers)
        folder_to_gguf(folder, folder / "m-F16.gguf")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    (cached / "refs" / "old").write_text("a" * 40)
    lines = open_each(hub, "acme/m:F16", "acme/m", cached, HF_HUB_OFFLINE="1")
    assert [line.split()[1] for line in lines] == ["30"] * 3


def test_an_unsupported_model_is_refused_from_its_headers(hub, tmp_path):
    tiny = tiny_checkpoint(tmp_path / "tiny")
    add_gguf(hub, "gguf/family.gguf", tiny, metadata={"general.architecture": "mamba"})
    add_gguf(hub, "gguf/pre.gguf", tiny, pre="jais")
    add_gguf(hub, "gguf/kind.gguf", tiny, metadata={"tokenizer.ggml.model": "rwkv"})
    add_gguf(hub, "gguf/type.gguf", tiny, tensors={"output.weight": np.zeros((2, 2), np.float64)})
    add_gguf(hub, "gguf/variant.gguf", tiny, tensors={"blk.0.new.weight": np.zeros(2, np.float32)})
    (hub.root / "gguf/empty.gguf").touch()
    weights = dict(read_safetensors(tiny / "model.safetensors"))
    weights["model.new.weight"] = np.zeros(2, np.float32)
    write_safetensors(tiny_checkpoint(hub.root / "variant") / "model.safetensors", weights)
    (tiny_checkpoint(hub.root / "mute") / "tokenizer.json").unlink()
    complaints = {
        "acme/gguf:family": "'mamba' is not supported",
        "acme/gguf:pre": "'jais' is not supported",
        "acme/gguf:kind": "'rwkv' is not supported",
        "acme/gguf:type": "unsupported type F64",
        "acme/gguf:variant": "does not use: blk.0.new.weight",
        "acme/gguf:empty": "acme/gguf/empty.gguf is truncated",
        "acme/variant": "does not use: model.new.weight",
        "acme/mute": "tokenizer.json",
    }
    for message, complaint in zip(open_each(hub, *complaints), complaints.values(), strict=True):
        assert complaint in message
    assert weights_downloaded(hub) == []


@pytest.mark.full
def test_a_plan_reads_only_headers(hub, tmp_path):
    folder = tiny_checkpoint(hub.root / "folder", vocab_size=2**16)
    file = add_gguf(hub, "gguf/m-F16.gguf", folder)
    shutil.copytree(folder, hub.root / "rangeless")
    sharded = shutil.copytree(folder, hub.root / "sharded")
    weights = dict(read_safetensors(folder / "model.safetensors"))
    (sharded / "model.safetensors").unlink()
    shards = {name: f"{at % 3}.safetensors" for at, name in enumerate(weights)}
    for shard in set(shards.values()):
        write_safetensors(sharded / shard, {n: w for n, w in weights.items() if shards[n] == shard})
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (config := tmp_path / "gpu.toml").write_text(ONE_GPU)

    local = {"acme/gguf:F16": file} | dict.fromkeys(
        ["acme/folder", "acme/sharded", "acme/rangeless"], folder
    )
    for (name, path), line in zip(
        local.items(), open_each(hub, *local, script=PLAN_EACH), strict=True
    ):
        expected = output(lahar("plan", path, "--config", config, "--workers=0", "--json"))
        assert json.loads(line) == json.loads(expected) | {"model": name}
    assert weights_downloaded(hub) == []
    assert hub.ranged_bytes < file.stat().st_size / 8
