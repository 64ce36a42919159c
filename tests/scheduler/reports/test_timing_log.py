import json
from datetime import datetime

import pytest
import structlog

from lahar.protocol.errors import LaharError
from lahar.scheduler.reports import TimingLog, read_timing_log, timing_log
from support.commands import eventually


@pytest.fixture
def events(make_run):
    run = make_run('a "name"\non two lines, größer')
    run.record(0, run.dispatch("matmul", 0))
    run.step(0, 9, run.span(gpu_ns=None, recording=0, dispatch_ns=(5,)))
    return run.events


@pytest.fixture
def path(events, tmp_path):
    write(tmp_path / "out" / "timing.jsonl", events)
    return tmp_path / "out" / "timing.jsonl"


def write(path, events, **options):
    with TimingLog(path, **options) as log:
        for event in events:
            log.write(event)


def test_a_line_is_an_event_with_a_version_and_a_timestamp(events, path):
    for line, event in zip(path.read_text().splitlines(), events, strict=True):
        fields = json.loads(line)
        assert datetime.fromisoformat(fields.pop("timestamp")).tzinfo
        assert fields == event.model_dump(mode="json") | {"version": 1}
    assert list(read_timing_log(path)) == events


def test_the_global_logging_configuration_plays_no_part(events, path):
    with structlog.testing.capture_logs() as captured:
        write(path, events)
    assert (captured, list(read_timing_log(path))) == ([], events)


def test_a_log_is_replaced_unless_it_is_appended_to(events, path):
    write(path, events[:1])
    with TimingLog(path, append=True) as log:
        log.write(events[1])
        log.flush()
        eventually(lambda: list(read_timing_log(path)) == events[:2])


@pytest.mark.parametrize("kept_bytes", [1, 9, 100, -2])
@pytest.mark.parametrize("padding", [b"", b"\0\0\0"])
def test_a_crash_loses_only_the_line_that_it_cut(events, path, kept_bytes, padding):
    *whole, last = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(whole) + last[:kept_bytes] + padding)
    assert list(read_timing_log(path)) == events[:-1]
    write(path, events, append=True)
    assert list(read_timing_log(path)) == events[:-1] + events


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b"\xff words", "is not JSON"),
        (b"[" * 5000, "is not JSON"),
        (b"[]", "is not a timing event"),
        (b'{"event":"step","version":1}', "is not a timing event: step.program"),
        (b'{"event":"step","version":2}', "has format version 2"),
        (b" " * 20_000, "is too long"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_when_it_is_reached(events, path, line, complaint, monkeypatch):
    monkeypatch.setattr(timing_log, "MAX_LINE_BYTES", 10_000)
    path.write_bytes(path.read_bytes() + line + b"\n")
    reader = read_timing_log(path)
    assert [next(reader) for _ in events] == events
    with pytest.raises(LaharError, match=f"line 4, {complaint}"):
        next(reader)


def test_unusable_paths_are_named(tmp_path):
    with pytest.raises(LaharError, match="cannot write"):
        TimingLog(tmp_path)
    with pytest.raises(LaharError, match="cannot read"):
        next(read_timing_log(tmp_path / "missing.jsonl"))
