"""Requests whose cost their sender chooses. The server runs under a cap on its memory."""

import json
import select
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from lahar.server.gate import MAX_BODY_BYTES, MAX_HELD_BYTES
from lahar.server.sandboxes import MAX_PREPARING
from support import costly
from support.commands import (
    PATIENCE_S,
    Services,
    complaint,
    eventually,
    front_end_processes,
    is_gone,
    is_sandbox,
    lahar_process,
    memory_cap,
)
from support.servers import ENDLESS, Server, calling_checkpoint, serving

CHAT = "/v1/chat/completions"
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def server(tmp_path_factory, folder):
    with serving(tmp_path_factory.mktemp("harm"), folder, prefix=memory_cap()) as server:
        yield server


@contextmanager
def beside_a_stream(server):
    """Another client's stream, under a grammar, must outlast the block, in the same front end."""
    front_end, is_over = front_end_processes(server.process.pid)[0], threading.Event()
    endless = costly.held_to({"type": "string", "pattern": "^c+$"})

    def read(stream):
        for chunk in stream:
            assert set(chunk.choices[0].delta.content) <= set('"c')
            if is_over.is_set():
                return True
        return False

    with (
        server.chat(stream=True, logit_bias={"70": 100}, **endless) as stream,
        ThreadPoolExecutor() as pool,
    ):
        reading = pool.submit(read, stream)
        try:
            yield
        finally:
            is_over.set()
        assert reading.result()
    assert front_end.is_running()


def busy_sandboxes(server):
    busy = []
    for process in filter(is_sandbox, front_end_processes(server.process.pid)):
        with suppress(psutil.Error):
            busy += [process] if process.status() == psutil.STATUS_RUNNING else []
    return busy


@pytest.mark.parametrize("place", [costly.held_to, costly.calling])
@pytest.mark.parametrize(
    "name",
    ["arrays", "pattern"]
    + [
        pytest.param(n, marks=pytest.mark.full)
        for n in costly.SCHEMAS
        if n not in ("arrays", "pattern")
    ],
)
def test_no_schema_costs_another_client_its_stream(server, name, place):
    fields = place(costly.SCHEMAS[name])
    with beside_a_stream(server):
        status, text = server.request(CHAT, costly.chat(**fields))
    assert status in (200, 400)
    assert status == 200 or json.loads(text)["error"]["param"] in (*fields, "messages")


def test_500_optional_properties_work(server):
    answer = server.chat(max_tokens=20, **costly.held_to(costly.optional(500)))
    assert answer.choices[0].message.content.startswith("{")


def test_work_ends_with_its_client(server):
    slow = {"prompt": "a", **costly.held_to(costly.optional(20_000))}
    with ExitStack() as clients:
        for _ in range(16):
            clients.enter_context(server.post_without_reading(**slow))
        working = eventually(lambda: busy_sandboxes(server))
        # Stopped, they can only end by being killed.
        for process in working:
            process.suspend()
        assert len(busy_sandboxes(server)) <= MAX_PREPARING
    eventually(lambda: all(map(is_gone, working)) and not busy_sandboxes(server))
    assert server.complete(max_tokens=1).usage.completion_tokens == 1


@pytest.mark.full
def test_huge_bodies_leave_the_scheduler_and_the_front_end_small(server):
    lasting = [psutil.Process(server.process.pid), front_end_processes(server.process.pid)[0]]
    before = [process.memory_info().rss for process in lasting]
    with beside_a_stream(server):
        for body in costly.bodies().values():
            assert server.request(CHAT, body)[0] in (200, 400)
    scheduler, front_end = (p.memory_info().rss - b for p, b in zip(lasting, before, strict=True))
    assert scheduler < 8 * 2**20
    assert front_end < 64 * 2**20


def test_bodies_in_flight_have_a_total_cap(server):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    large = costly.chat(padding=" " * 2**20)
    holders = []

    def refuses_at_the_cap():
        # A request that overtakes a holder's last bytes gets that holder refused in its place.
        for refused in select.select(holders, [], [], 0)[0]:
            assert refused.recv(4096).startswith(b"HTTP/1.1 503")
            holders.remove(refused)
        while len(holders) < MAX_HELD_BYTES // MAX_BODY_BYTES:
            holders.append(clients.enter_context(server.connect()))
            holders[-1].sendall(head % MAX_BODY_BYTES + bytes(MAX_BODY_BYTES - 1))
        return server.request(CHAT, large)[0] == 503

    with ExitStack() as clients:
        eventually(refuses_at_the_cap)
        assert server.request(CHAT, costly.chat())[0] == 200
    eventually(lambda: server.request(CHAT, large)[0] == 200)


LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
TEMPLATES = {
    "silent": LOOPS.replace("BODY", ""),
    "wordy": LOOPS.replace("BODY", "word " * 20),
    "repeating": "{{ 'a' * 10**11 }}",
    "doubling": "{% set a = 'aaaaaaaa' %}" + "{% set a = a ~ a %}" * 50,
}


@pytest.mark.full
def test_a_runaway_template_is_blamed(tmp_path):
    folder = calling_checkpoint(tmp_path / "tiny", "hermes")
    cases = [
        f"{{% if messages[0].content == '{n}' %}}{t}{{% endif %}}" for n, t in TEMPLATES.items()
    ]
    (folder / "chat_template.jinja").write_text("".join(cases) + "fine")
    with serving(tmp_path, folder, prefix=memory_cap()) as server:
        for name in TEMPLATES:
            body = costly.chat(messages=[{"role": "user", "content": name}])
            status, text = server.request(CHAT, body)
            assert (status, "chat template" in text, "limit" in text or "memory" in text) == (
                400,
                True,
                True,
            )
            ran = lahar_process("run", folder, name, "--device=cpu", prefix=memory_cap())
            assert "chat template failed: it " in complaint(ran)
        assert server.request(CHAT, costly.chat())[0] == 200


def test_run_refuses_a_huge_prompt_by_its_length(folder):
    flags = ["-", "--device=cpu", "--context=8192"]
    ran = lahar_process("run", folder, *flags, input="a b " * 4_000_000, prefix=memory_cap())
    assert "no room in a context of 8,192" in complaint(ran)


@pytest.mark.parametrize(
    ("victim", "how"), [(0, signal.SIGKILL), (0, signal.SIGSTOP), (1, signal.SIGKILL)]
)
def test_a_lost_front_end_is_replaced_and_the_model_stays(tmp_path, folder, victim, how):
    (tmp_path / "c.toml").write_text("[scheduler]\nworker_timeout_s = 3")
    with serving(tmp_path, folder, "--config=c.toml") as server:
        options = {"prompt": [5] * 200, "temperature": 0, "extra_body": ENDLESS}
        expected = server.complete(**options).choices
        with server.post_without_reading(prompt="a", max_tokens=30_000, **ENDLESS):
            eventually(server.sequences)
            old = front_end_processes(server.process.pid)
            old[victim].send_signal(how)
            eventually(lambda: all(map(is_gone, old)))
        server.wait_until_healthy().wait_until_idle()
        answer = server.complete(**options)
        assert answer.choices == expected
        assert answer.usage.prompt_tokens_details.cached_tokens == 192
        assert server.process.log().count("loading") == 1


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_a_server(tmp_path, folder, how):
    with Services(tmp_path) as services:
        server = Server(services.start("serve", folder, "--port=0", "--device=cpu"))
        services.enter_context(server.client)
        server.wait_until_healthy()
        with server.post_without_reading(prompt="a", **costly.held_to(costly.optional(20_000))):
            eventually(lambda: busy_sandboxes(server))[0].suspend()
            family = psutil.Process(server.process.pid).children(recursive=True)
            server.process.send_signal(how)
            server.process.wait(PATIENCE_S)
            eventually(lambda: all(map(is_gone, family)))
        assert "Traceback" not in server.process.log()


def test_a_worker_that_hangs_is_ended_and_restarted(tmp_path, folder):
    (tmp_path / "c.toml").write_text("[scheduler]\nworker_timeout_s = 3")
    with serving(tmp_path, folder, "--config=c.toml") as server:
        stopped = psutil.Process(server.status()["workers"][0]["pid"])
        stopped.suspend()
        eventually(lambda: is_gone(stopped))
        eventually(lambda: len({w["pid"] for w in server.status()["workers"]} - {stopped.pid}) == 2)
        assert server.wait_until_healthy().complete(max_tokens=1).usage.completion_tokens == 1
