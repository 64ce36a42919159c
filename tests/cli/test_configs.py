import re
from pathlib import Path

import pytest

from lahar.cli.configs import ClusterConfig, read_config
from lahar.scheduler.config import SchedulerConfig
from lahar.worker.config import WorkerConfig
from support.commands import complaint, free_address, lahar
from support.tools import ROOT

WORKER = 'name = "é"\ndevice = 1\nmax_memory = "1.5 GiB"\n'


def read(kind, data, **flags):
    Path("config.toml").write_bytes(data)
    return read_config(kind, Path("config.toml"), **flags)


@pytest.mark.parametrize(
    ("name", "kind"), [("scheduler", SchedulerConfig), ("worker-0", WorkerConfig)]
)
def test_the_shipped_files_and_the_manual_show_every_setting(name, kind):
    text = (ROOT / "configs" / f"{name}.toml").read_text()
    uncommented = re.sub(r"(?m)^# (\w+ = )", r"\1", text)
    assert read(kind, uncommented.encode()).model_fields_set == set(kind.model_fields)
    manual = (ROOT / "docs" / "configuration.md").read_text()
    assert [key for key in kind.model_fields if f"| `{key}` |" not in manual] == []


@pytest.mark.parametrize(
    "data",
    [
        WORKER.encode(),
        f"version = 1\n{WORKER}".encode(),
        WORKER.replace("\n", "\r\n").encode("utf-8-sig"),
        WORKER.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["plain", "versioned", "Notepad", "PowerShell"],
)
def test_files_as_people_save_them(data):
    config = read(WorkerConfig, data)
    assert (config.name, config.device, config.max_memory) == ("é", "1", 3 * 2**29)


def test_flags_override_the_file():
    config = read(WorkerConfig, WORKER.encode(), name="flag", device=None)
    assert (config.name, config.device) == ("flag", "1")
    assert read(WorkerConfig, WORKER.encode(), device="CPU").device == "cpu"


def test_a_key_and_a_model_are_found_beside_the_file():
    (folder := Path("my configs")).mkdir()
    (folder / "model.gguf").touch()
    (folder / "up.toml").write_text('[scheduler]\nkey_file = "key"\nmodel = "model.gguf"')
    settings = read_config(ClusterConfig, folder / "up.toml").scheduler
    assert (settings.key_file, settings.model) == (folder / "key", "my configs/model.gguf")
    Path("model.gguf").touch()
    assert read_config(ClusterConfig, folder / "up.toml").scheduler.model == "model.gguf"


def test_a_path_may_start_at_home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    cluster = read(ClusterConfig, b'[scheduler]\ntiming_log = "~/log"')
    assert cluster.scheduler.timing_log == Path("/home/someone/log")


@pytest.mark.parametrize(
    ("command", "text", "cause"),
    [
        ("scheduler", "listen = tcp://127.0.0.1:1", "not valid TOML: Invalid value (at line 1"),
        ("scheduler", "version = 2", "format version 2"),
        (
            "scheduler",
            "lisen = 1",
            "unknown setting 'lisen'; did you mean 'listen'? this command takes listen,",
        ),
        ("scheduler", WORKER, "unknown setting 'device'"),
        ("scheduler", "min_workers = 0", "min_workers: Input should be greater than 0"),
        ("scheduler", "worker_timeout_s = nan", "worker_timeout_s"),
        ("scheduler", 'timing_log = "."', "cannot write ."),
        ("scheduler", "a = " + "[" * 5000, "nested too deeply"),
        ("scheduler", "#" * 2**21, "1 MiB limit"),
        ("worker", 'name = "\udce9"', "save it as UTF-8"),
        ("worker", 'name = ""', "name: "),
        ("worker", 'max_memory = "plenty"', "max_memory: "),
        ("worker", 'disable = ["speed"]', "'int8_dot' or 'cooperative_matrix'"),
        ("worker", 'listen = "0.0.0.0:0"', "not on loopback"),
        ("up", "[[workers]]\ndevcie = 1", "did you mean 'device'? [workers] takes"),
        ("up", "[scheduler.pins]\na = [0, 4]\nb = [4, 5]", "layer 4 is pinned to both"),
        ("up", "[scheduler.pins]\na = [4, 0]", "[first layer, last layer]"),
        ("up", '[[hypothetical]]\nname = "x"', "give memory and bandwidth_gbps"),
        ("scheduler", 'key_file = "absent"', "cannot read the key file"),
        ("scheduler", 'key_file = "bad.toml"', "is not a key from `lahar keygen`"),
        ("up", "workers = 2", "[[workers]]"),
        ("up", '[[workers]]\n[[workers]]\nname = "worker-0"', "2 workers are named 'worker-0'"),
        ("up", '[[workers]]\nconnect = "localhost:1"', "leave out their connect"),
        ("up --workers=2", "[[workers]]", "leave out --workers"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_config_gives_one_line(command, text, cause):
    Path("bad.toml").write_text(text, errors="surrogateescape")
    address = ["--connect" if command == "worker" else "--listen", free_address()]
    assert cause in complaint(lahar(*command.split(), "--config=bad.toml", *address))
