import json
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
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


def steps(make_run, count, program=7):
    run = make_run()
    run.record(0, run.dispatch("matmul", 0))
    for _ in range(count):
        run.sample(0, 5)
    return [event.model_copy(update={"program": program}) for event in run.events]


@pytest.mark.parametrize("backups", [0, 2])
def test_each_rotated_file_can_be_read_alone(make_run, tmp_path, backups):
    first, second = steps(make_run, 100), steps(make_run, 100, program=8)
    mixed = [event for pair in zip(first, second, strict=True) for event in pair]
    write(tmp_path / "log", mixed, max_bytes=8000, backups=backups)

    files = sorted(tmp_path.iterdir(), reverse=True)
    assert [file.name for file in files] == ["log.2", "log.1", "log"][2 - backups :]
    kept = []
    for file in files:
        assert file.stat().st_size < 10_000
        found = list(read_timing_log(file))
        kept += [event for event in found if event.event == "step"]
        for own in (first, second):
            lines = [event for event in found if event.program == own[0].program]
            assert lines[:2] in (own[:2], [])
    assert len(kept) > 8 * backups
    assert kept == mixed[-len(kept) :]


def test_files_hold_steps_even_if_the_repeated_lines_exceed_their_size(make_run, tmp_path):
    run = make_run()
    for recording in range(40):
        run.record(recording, run.dispatch("matmul", 0))
    for _ in range(100):
        run.sample(0, 5)
    write(tmp_path / "log", run.events, max_bytes=4000, backups=1)
    kinds = [event.event for event in read_timing_log(tmp_path / "log.1")]
    assert kinds.count("recorded") == 40
    assert 10 < kinds.count("step") < 40


def test_a_full_disk_costs_counted_events_until_there_is_room(make_run, tmp_path):
    events, path = steps(make_run, 30), tmp_path / "log"
    script = f"""
        import resource, signal, sys, time
        from lahar.scheduler.reports import TimingLog, read_timing_log
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        events = list(read_timing_log({str(tmp_path / "all")!r}))
        with TimingLog({str(path)!r}, on_error=lambda error: print(error.strerror)) as log:
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
            for count, event in enumerate(events[:12], 1):
                log.write(event)
                log.flush()
                while log.dropped < count:
                    time.sleep(0.01)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            for event in events[12:]:
                log.write(event)
        print(log.dropped)
    """
    write(tmp_path / "all", events)
    printed = subprocess.check_output([sys.executable, "-Bc", textwrap.dedent(script)], text=True)
    assert printed.splitlines() == ["File too large", "12"]
    assert list(read_timing_log(path)) == events[:2] + events[12:]


def test_a_stalled_disk_blocks_nobody(make_run, tmp_path, monkeypatch):
    monkeypatch.setattr(timing_log, "MAX_BACKLOG_BYTES", 100_000)
    os.mkfifo(pipe := tmp_path / "pipe")
    events = steps(make_run, 2000)
    with (
        os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader,
        ThreadPoolExecutor() as pool,
    ):
        with TimingLog(pipe, max_bytes=1000) as log:
            for event in events:
                log.write(event)
            os.set_blocking(reader.fileno(), True)
            lines = pool.submit(reader.readlines)
        assert 0 < log.dropped == len(events) - len(lines.result())


def test_unusable_paths_are_named(tmp_path):
    with pytest.raises(LaharError, match="cannot write"):
        TimingLog(tmp_path)
    with pytest.raises(LaharError, match="cannot read"):
        next(read_timing_log(tmp_path / "missing.jsonl"))
