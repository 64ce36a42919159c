"""Starting a server, its key, and the loss of a worker."""

import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from starlette.datastructures import Headers

from lahar import Model, connect
from lahar.scheduler.config import SchedulerConfig
from lahar.server.access import check_access
from lahar.server.errors import ApiError
from support.commands import Services, complaint, eventually, free_address, lahar, lahar_process
from support.models import tiny_gguf
from support.servers import ENDLESS, Server, serving

PROMPT = [5, 300, 301]


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    """A SentencePiece vocabulary, and no chat template."""
    home, address = tmp_path_factory.mktemp("keyed"), free_address()
    path = tiny_gguf(home / "random.gguf", "F16")
    (home / "config.toml").write_text(f'[scheduler]\nmodel = "{path}"\napi_key = "overridden"')
    flags = ["--config=config.toml", "--context=32", f"--listen={address}"]
    with serving(home, *flags, key="s3cret", env={"LAHAR_API_KEY": "s3cret"}) as server:
        server.address, server.tokenizer = address, Model(path).tokenizer
        yield server


def test_all_but_health_needs_the_key(keyed):
    with pytest.raises(openai.AuthenticationError) as refused:
        keyed.client.with_options(api_key="overridden").models.list()
    assert refused.value.code == "invalid_api_key"
    paths = ["/health", "/status", "/metrics", "/v1/models"]
    assert [keyed.request(path, headers={})[0] for path in paths] == [200, 401, 401, 401]
    assert keyed.request("/v1/completions", b" " * 2**22, {"Authorization": "Bearer é"})[0] == 401
    assert (
        keyed.request("/status", None, {"Authorization": "Bearer s3cret", "Host": "gpu"})[0] == 200
    )
    assert "s3cret" not in keyed.process.log()


def test_a_python_client_reaches_the_same_engine(keyed):
    answer = keyed.complete(PROMPT, temperature=0, max_tokens=8, echo=True, extra_body=ENDLESS)
    with connect(keyed.address) as client:
        tokens = list(client.attach().generate(PROMPT, max_tokens=8))
        assert client.status().graphs == ("random",)
    assert answer.choices[0].text == keyed.tokenizer.decode(PROMPT + tokens)


def test_an_answer_ends_with_the_context(keyed):
    answer = keyed.complete(PROMPT, max_tokens=10**12, extra_body=ENDLESS)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (32, "length")


def test_a_schema_holds_with_sentencepiece(keyed):
    forced = {"type": "json_schema", "json_schema": {"schema": {"const": ["w1 é", "</s>"]}}}
    answer = keyed.complete(PROMPT, max_tokens=28, extra_body={"response_format": forced})
    assert answer.choices[0].text == '["w1 é", "</s>"]'


def test_chat_needs_a_template(keyed):
    with pytest.raises(openai.BadRequestError, match="no chat template; use /v1/completions"):
        keyed.chat()


def test_a_scheduler_serves_whenever_it_has_its_workers(tmp_path, folder):
    with Services(tmp_path) as services, ThreadPoolExecutor() as pool:
        settings = f'model = "{folder}"\nport = 0\nmin_workers = 2\njoin_timeout_s = 0'
        settings += '\nplacement = "spread"\nrecovery_timeout_s = 0'
        server = Server(services.scheduler(settings))
        services.enter_context(server.client)
        eventually(lambda: "needs 2" in server.request("/health")[1])
        last, first = services.worker("a"), services.worker("b")
        expected = server.wait_until_healthy().complete(temperature=0).choices

        long = {"max_tokens": 30_000, "extra_body": ENDLESS}
        stream, plain = server.complete(stream=True, **long), pool.submit(server.complete, **long)
        eventually(lambda: server.sequences() == 2)
        first.kill()
        eventually(lambda: [worker["layers"] for worker in server.status()["workers"]] == [[0, 1]])
        assert server.wait_until_healthy().complete(temperature=0).choices == expected
        assert server.sequences() == 2
        last.kill()
        with pytest.raises(openai.APIError, match="'a' disconnected, and no worker is left"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match=r"503.*worker 'a' disconnected"):
            plain.result()
        with pytest.raises(openai.InternalServerError, match=r"503.*not ready"):
            server.complete()
        assert (server.request("/health")[0], server.status()["ready"]) == (503, False)
        assert server.metrics()["lahar_requests_total/failed"] == 2

        services.worker("c")
        services.worker("d")
        assert server.wait_until_healthy().complete(temperature=0).choices == expected


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "name the model"),
        (["absent.gguf"], "no such file"),
        (["absent.gguf", "--host=0.0.0.0"], "set an API key"),
        (["absent.gguf", "--host=::"], "set an API key"),
        (["absent.gguf", "--host=0.0.0.0", "--api-key=k"], "no such file"),
        (["absent.gguf", "--host=0.0.0.0", "--allow-unauthenticated"], "no such file"),
        (["absent.gguf", "--api-key="], "api_key: "),
        (["absent.gguf", "--port=65536"], "port: "),
    ],
)
def test_a_mistake_gives_one_line_before_anything_listens(flags, cause):
    assert cause in complaint(lahar("serve", "--device=cpu", *flags))


def test_it_has_room_for_more_connections_than_the_shell_allows_files(tmp_path, folder):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with Services(tmp_path) as services:
        settings = f'model = "{folder}"\nport = 0'
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        try:
            process = services.scheduler(settings)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        server = Server(process)
        services.enter_context(server.client)
        for _ in range(300):
            services.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert server.request("/v1/models")[0] == 200


@pytest.mark.parametrize(
    ("memories", "more", "is_measured"),
    [
        ([2**32], [], False),
        ([2**32], ["--context=64"], True),
        ([2**28], [], True),
        ([2**32, 2**32], [], True),
    ],
)
def test_a_first_start_measures_workers_only_if_a_choice_may_need_it(
    tmp_path, folder, memories, more, is_measured
):
    workers = (f'[[workers]]\ndevice = "cpu"\nmax_memory = {each}\n' for each in memories)
    (tmp_path / "config.toml").write_text("".join(workers))
    flags, cache = ["--config=config.toml", "--port=0", *more], tmp_path / "cache"
    with Services(tmp_path) as services:
        server = Server(services.start("serve", folder, *flags, env={"LAHAR_CACHE": str(cache)}))
        with server.client:
            assert server.wait_until_healthy().complete(max_tokens=1).usage.completion_tokens == 1
    assert any(cache.glob("speeds/*.json")) == is_measured


def test_the_opt_out_admits_any_host_name():
    config, headers = SchedulerConfig(allow_unauthenticated=True), Headers({"host": "gpu:8000"})
    check_access(config, "/status", headers)
    with pytest.raises(ApiError, match="web page"):
        check_access(config, "/status", Headers({**headers, "origin": "https://page.example"}))


def test_a_server_that_cannot_start_says_why(tmp_path, folder):
    def last_words(*arguments):
        result = lahar_process(*arguments, "--device=cpu", cwd=tmp_path, timeout=60)
        assert result.returncode == 2
        assert "Traceback" not in result.stderr
        return result.stderr.splitlines()[-1]

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already" in last_words("serve", folder, f"--port={port}")
    settings = f'[scheduler]\nmodel = "{folder}"\nport = 0\ncontext = 512\nkv_tokens = 64'
    (tmp_path / "up.toml").write_text(settings)
    assert "lower the context" in last_words("up", "--config=up.toml", f"--listen={free_address()}")
