"""Several models on one server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import lahar
from support.commands import Services, complaint, eventually, lahar_process, output
from support.commands import lahar as run_lahar
from support.models import tiny_checkpoint
from support.servers import ENDLESS, Server

NAMES = ["a", "b"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("several")
    for seed, name in enumerate([*NAMES, "damaged", "changed"]):
        tiny_checkpoint(home / name, seed=seed)
    tiny_checkpoint(home / "huge", intermediate_size=8192)
    (home / "damaged" / "model.safetensors").write_bytes(b"")
    return home


@pytest.fixture(scope="module")
def server(home):
    """Its worker has room for one of the small models, and not for two."""
    room = "[scheduler]\ncontext = 256\nsequences = 4\n"
    (home / "plan.toml").write_text(room)
    planned = output(
        run_lahar("plan", home / "a", f"--config={home}/plan.toml", "--device=cpu", "--json")
    )
    stage = json.loads(planned)["stages"][0]
    needed = sum(stage[f"{kind}_bytes"] for kind in ("weight", "kv", "scratch"))
    (home / "c.toml").write_text(
        f'{room}model = ["a", "b", "damaged", "huge", "changed"]\n'
        f'[[workers]]\ndevice = "cpu"\nmax_memory = {needed * 5 // 4}'
    )
    with Services(home) as services:
        flags = "--config=c.toml", "--port=0", f"--listen={services.address}"
        server = Server(services.start("serve", *flags))
        server.address = services.address
        with server.client:
            yield server.wait_until_healthy()
        assert "Traceback" not in server.process.log()


def answer(server, name, max_tokens=20, **fields):
    reply = server.client.completions.create(
        model=name,
        prompt="hello",
        temperature=0,
        max_tokens=max_tokens,
        extra_body=ENDLESS,
        **fields,
    )
    if fields:
        return "".join(chunk.choices[0].text for chunk in reply)
    assert reply.model == name.lower()
    return reply.choices[0].text


def loaded(server):
    return [each["name"] for each in server.status()["models"] if each["state"] == "loaded"]


def test_a_model_loads_when_it_is_asked_for_by_name(server):
    assert [model.id for model in server.client.models.list()] == ["a", "b", "huge", "changed"]
    assert loaded(server) == []
    assert answer(server, "b") != answer(server, "A")
    assert loaded(server) == ["a"]
    with pytest.raises(openai.NotFoundError, match="this server has a, b"):
        answer(server, "c")


def test_models_take_turns_under_mixed_traffic(server):
    """Each client asks again as soon as it has its answer, so neither model is ever idle."""
    expected = {name: answer(server, name, 100) for name in NAMES}
    used = server.status()["workers"][0]["used_bytes"]
    turns = server.process.log().count("unloading")

    def keep_asking(name):
        answers = 0
        while server.process.log().count("unloading") < turns + 4 or not answers:
            assert answer(server, name, 100, stream=True) == expected[name]
            answers += 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(keep_asking, NAMES * 2))
    eventually(lambda: not server.metrics()["lahar_sequences_running"])
    assert len(loaded(server)) == 1
    assert server.status()["workers"][0]["used_bytes"] == used
    assert not server.metrics()["lahar_kv_tokens_used"]


@pytest.mark.parametrize(
    ("name", "reason"), [("damaged", "damaged"), ("huge", "does not fit"), ("changed", "changed")]
)
def test_a_model_that_fails_to_load_takes_no_other_down(server, home, name, reason):
    (home / "changed" / "model.safetensors").write_bytes(b"gone")
    expected = answer(server, "a")
    with pytest.raises(openai.InternalServerError, match=reason):
        answer(server, name)
    assert (loaded(server), server.request("/health")[0]) == (["a"], 200)
    assert answer(server, "a") == expected


def test_commands_and_python_use_the_served_copy(server, home):
    """A second copy would not fit."""
    expected, loads = answer(server, "b", 5), server.process.log().count("] loading")
    connect = f"--connect={server.address}"
    ran = run_lahar(
        "run", home / "b", "hello", "--raw", "--temperature=0", "-n5", connect, "--json"
    )
    assert json.loads(output(ran))["text"] == expected
    assert json.loads(output(ran))["timings"]["decode_tokens_per_s"] > 0
    assert "decode" in output(run_lahar("bench", home / "b", "-p8", "-n4", "--repeat=1", connect))
    chatted = run_lahar(
        "chat", home / "b", "--raw", "--temperature=0", "-n5", connect, stdin=b"hello"
    )
    assert output(chatted) == f"{expected}\n"
    with lahar.connect(server.address) as client, client.attach("b") as program:
        answer(server, "a")
        prompt = json.loads(output(ran))["prompt_tokens"]
        assert list(program.generate(prompt, max_tokens=5)) == json.loads(output(ran))["tokens"]
    assert server.process.log().count("] loading") == loads


def test_a_server_none_of_whose_models_opens_says_why(home):
    refused = lahar_process("serve", home / "damaged", home / "missing", "--device=cpu")
    assert re.search("damaged.*no such file", complaint(refused))
