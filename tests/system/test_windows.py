"""The wheel on Windows Python, under Wine. CI runs those that are not marked slow."""

import json
import shutil
from itertools import islice

import openai
import pytest

import lahar
from lahar import Model, Sampling
from support import reference
from support.commands import PATIENCE_S, Services, eventually, output
from support.commands import lahar as lahar_here
from support.models import SMOLLM2, tiny_checkpoint
from support.servers import HELLO, Server
from support.tools import ROOT
from support.wine import on_windows, running_wine

slow = pytest.mark.slow
GREEDY = ["--temperature=0", "-n20"]


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    with running_wine(tmp_path_factory.mktemp("wine")) as wine:
        yield wine


@pytest.fixture(autouse=True)
def _ending_the_parent_leaves_nothing(wine):
    yield
    eventually(lambda: not wine.pythons())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("models") / "Zoë's modèle 模型")


def test_serve_answers_the_openai_client(wine, folder):
    flags = ["--port=0", "--workers=2", "--device=cpu"]
    expected = json.loads(output(lahar_here("run", folder, "hello", *GREEDY, *flags[2:], "--json")))
    with wine.started("serve", on_windows(folder), *flags) as process:
        server = Server(process).wait_until_healthy()
        with server.client:
            chunks = server.chat(HELLO, temperature=0, max_tokens=20, stream=True)
            assert "".join(c.choices[0].delta.content or "" for c in chunks) == expected["text"]
            held = server.chat(extra_body={"choice": ["yes", "no"]})
            assert held.choices[0].message.content in ("yes", "no")
        assert len(wine.pythons()) >= 5
        assert "Traceback" not in process.log()


@slow
def test_a_runaway_request_loses_only_its_sandbox(wine, folder, tmp_path):
    runaway = "{% if motto %}{{ 'a' * 10**9 }}{% endif %}hello"
    (shutil.copytree(folder, tmp_path / "m") / "chat_template.jinja").write_text(runaway)
    with wine.started("serve", on_windows(tmp_path / "m"), "--port=0", "--device=cpu") as process:
        server = Server(process).wait_until_healthy()
        with server.client:
            with pytest.raises(openai.BadRequestError, match="template"):
                server.chat(extra_body={"chat_template_kwargs": {"motto": 1}})
            assert server.chat(max_tokens=1).usage.completion_tokens == 1


@slow
@pytest.mark.hub
def test_run_gives_the_reference_tokens_on_two_vulkan_workers(wine, tmp_path):
    from huggingface_hub import snapshot_download

    lines = (ROOT / "tests" / "data" / "smollm2-greedy.jsonl").read_text().splitlines()
    case = next(case for case in map(json.loads, lines) if min(case["margins"]) > 0.1)
    source = on_windows(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors"]))
    flags = ["--temperature=0", f"-n{len(case['tokens'])}", "--workers=2", "--json"]
    flags += ["--out", on_windows(tmp_path / "déjà vu"), *["--raw"] * case["raw"]]
    result = json.loads(wine.lahar("run", source, case["prompt"], *flags, timeout=300))
    assert result["tokens"] == case["tokens"]
    assert ["llvmpipe" in stage["device"] for stage in result["stages"]] == [True, True]
    assert (tmp_path / "déjà vu" / "report.html").exists()


@slow
def test_a_worker_joins_a_linux_scheduler_and_is_replaced_in_mid_sentence(wine, folder, tmp_path):
    model, prompt, key = Model(folder), reference.random_prompt(20), tmp_path / "the kéy"
    wine.lahar("keygen", "-o", on_windows(key))
    (config := tmp_path / "scheduler.toml").write_text('placement = "spread"\nmin_workers = 2')
    with Services(tmp_path) as services:
        joining = ["--connect", services.address, "--key-file"]
        pc = ["worker", *joining, on_windows(key), "--device=auto"]
        services.start(
            "scheduler", "--listen", services.address, "--key-file", key, "--config", config
        )
        services.start("worker", *joining, key, "--name=linux", "--device=cpu")
        with (
            wine.started(*pc, "--name=pc") as first,
            lahar.connect(services.address, key=key.read_text(), timeout_s=PATIENCE_S) as client,
        ):
            eventually(lambda: len(client.status().links) == 4, 2 * PATIENCE_S)
            program = client.load(model.graph, weights=model.weights, context=256)
            assert {stage.worker for stage in program.stages} == {"linux", "pc"}
            asked = {"max_tokens": 200, "sampling": Sampling(temperature=0.5, seed=1)}
            expected = list(program.generate(prompt, **asked))
            with wine.started(*pc, "--name=spare"):
                eventually(lambda: len(client.status().links) == 9, 2 * PATIENCE_S)
                generation = program.generate(prompt, **asked)
                begun = list(islice(generation, 5))
                first.kill()
                assert generation.received < 200
                assert [*begun, *generation] == expected
                assert {stage.worker for stage in program.stages} == {"linux", "spare"}


@slow
@pytest.mark.parametrize("encoding", ["", "cp437"])
def test_no_character_of_an_answer_is_lost(wine, folder, encoding):
    """A pipe has an 8-bit code page unless Lahar sees to it. One that the user names is kept."""
    flags = [*GREEDY, "--device=cpu"]
    expected = output(lahar_here("chat", folder, *flags, stdin="Grüße, 世界\n".encode()))
    stdin, env = "Grüße, 世界\r\n".encode("utf-16"), {"PYTHONIOENCODING": encoding}
    printed = wine.lahar("chat", on_windows(folder), *flags, stdin=stdin, env=env)
    assert any(ord(character) > 255 for character in expected)
    assert printed == expected.replace("\n", "\r\n").encode(encoding or "utf-8", "backslashreplace")


@slow
def test_devices_lists_lavapipe_or_gives_advice_for_windows(wine):
    assert b"llvmpipe" in wine.lahar("devices")
    with pytest.raises(AssertionError, match=r"from its maker's site|from NVIDIA, AMD or Intel"):
        wine.lahar("devices", env={"WINEDLLOVERRIDES": "ucrtbase=n,b;vulkan-1,winevulkan="})


_CACHING = """
import sys
from pathlib import Path
import numpy as np
from lahar.protocol.paths import read_cached, write_cached, cache_dir
from lahar.worker.weight_cache import WeightCache

def store(digest):
    with WeightCache(folder, 4096) as cache:
        cache.reserve({digest: 100})
        cache.write(digest, 0, np.ones(100, np.uint8))
        cache.commit(digest)

folder = Path(sys.argv[1])
store("a" * 64)
write_cached("entry", b"old")
with (folder / ("a" * 64)).open("rb"), (cache_dir() / "entry").open("rb"):
    store("b" * 64)
    write_cached("entry", b"new")
print(*sorted(path.name[0] for path in folder.iterdir()), read_cached("entry").decode())
store("c" * 64)
print(*sorted(path.name[0] for path in folder.iterdir()), len([*cache_dir().glob("entry*")]))
"""


@slow
def test_the_cache_copes_with_files_that_are_open(wine, tmp_path):
    (script := tmp_path / "caching.py").write_text(_CACHING)
    printed = wine.python(on_windows(script), on_windows(tmp_path / "weights"))
    assert printed.splitlines() == [b"a b old", b"c 1"]
