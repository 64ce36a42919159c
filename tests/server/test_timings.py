"""Where each request's time went: in its reply, and in the logs."""

import json
import os
import signal

import pytest

from support.commands import eventually, lahar, output
from support.models import tiny_checkpoint
from support.servers import ENDLESS, HELLO, serving

pytestmark = pytest.mark.full


def test_a_request_tells_of_its_queue_its_cache_and_its_move(tmp_path):
    log, config = tmp_path / "timing.jsonl", tmp_path / "cluster.toml"
    config.write_text(f'[scheduler]\nsequences = 1\nspeculation = false\ntiming_log = "{log}"')
    folder = tiny_checkpoint(tmp_path / "model", max_position_embeddings=2048)
    with serving(tmp_path, folder, "--config", config) as server:
        asked = {"prompt": [5] * 100, "extra_body": ENDLESS}
        moved = server.complete(max_tokens=600, stream=True, **asked)
        next(moved)
        os.kill(server.status()["workers"][1]["pid"], signal.SIGKILL)
        eventually(lambda: server.status()["events"][-1]["kind"] == "moved")
        queued, moved = server.complete(max_tokens=3, **asked).timings, [*moved][-1].timings
        assert (moved["moves"], moved["predicted_n"], moved["paused_ms"] > 0) == (1, 600, True)
        assert (queued["cache_n"], queued["prompt_n"], queued["moves"]) == (64, 36, 0)
        assert queued["queue_ms"] > queued["prompt_ms"] > 0

        for route, fields in [("messages", {"messages": HELLO}), ("responses", {"input": "hello"})]:
            body = json.dumps(fields | {"max_tokens": 2} | ENDLESS)
            assert (
                json.loads(server.request(f"/v1/{route}", body)[1])["timings"]["predicted_n"] == 2
            )
        assert server.process.log().count("a request ended") == 4
    logged = [json.loads(line) for line in log.read_text().splitlines()]
    first, second, *_ = (event for event in logged if event["event"] == "request")
    assert (first["moves"], first["tokens"], second["cached_tokens"]) == (1, 600, 64)
    assert second["queue_ns"] / 1e6 == pytest.approx(queued["queue_ms"], abs=0.001)
    assert "placed again" in output(lahar("report", log))
