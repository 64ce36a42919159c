"""Runs the `lahar` command: in this process, in a child, or in the background."""

import io
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from itertools import count
from unittest import mock

import psutil
import pytest

from lahar import connect
from lahar.cli import main

LAHAR = [sys.executable, "-m", "lahar"]
PATIENCE_S = 60
"""For what should happen at once. Only a hang takes this long."""


def lahar(*arguments, stdin=b""):
    """In this process, which saves a second. An error that would be a traceback is raised."""
    out, err = io.StringIO(), io.StringIO()
    argv, source = ["lahar", *map(str, arguments)], io.TextIOWrapper(io.BytesIO(stdin))
    with (
        mock.patch.multiple(sys, argv=argv, stdin=source, excepthook=sys.excepthook),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    return subprocess.CompletedProcess(argv, ending.value.code, out.getvalue(), err.getvalue())


def lahar_process(*arguments, env=None, prefix=(), **options):
    command, env = [*prefix, *LAHAR, *map(str, arguments)], os.environ | (env or {})
    return subprocess.run(command, env=env, capture_output=True, text=True, **options)


def memory_cap(gibibytes=2):
    """A prefix for a command. The cap is on the data of each of its processes."""
    return ["sh", "-c", f'ulimit -d {gibibytes * 2**20} && exec "$@"', "sh"]


def output(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def complaint(result):
    """The one line that a user's mistake gets."""
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    (line,) = result.stderr.splitlines()
    assert line.startswith("lahar: ")
    assert "internal error" not in line
    return line


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def first_of_two_free_addresses():
    """Below the ports that outgoing connections take, and keep for a minute after they close."""
    for port in range(20_000 + os.getpid() % 10_000, 32_000):
        with suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 1))
            return f"tcp://127.0.0.1:{port}"
    pytest.fail("no two ports in a row are free")


def importing_from(folder):
    """An environment in which Python runs the folder's sitecustomize.py."""
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    }


def eventually(condition, patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def front_end_processes(pid):
    """A service's front end, then its zygote, then their sandboxes."""
    return list(filter(_is_of_a_front_end, psutil.Process(pid).children(recursive=True)))


def worker_processes(pid):
    """Not all of a command's children: an import may run a program, such as ldconfig."""
    return list(filter(_is_worker, psutil.Process(pid).children()))


def is_sandbox(process):
    with suppress(psutil.Error):
        return len(list(filter(_is_of_a_front_end, process.parents()))) == 2
    return False


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def _runs(module, process):
    with suppress(psutil.Error):
        return module in process.cmdline()
    return False


_is_of_a_front_end = partial(_runs, "lahar.server")
_is_worker = partial(_runs, "lahar.worker")


@contextmanager
def no_process_left():
    """A service that was running before may keep idle sandboxes. Its own end is checked too."""
    before = set(psutil.Process().children(recursive=True))
    yield
    now = set(psutil.Process().children(recursive=True))
    left = [process for process in now - before if not (is_sandbox(process) or _has_ended(process))]
    described = list(map(str, left))
    for process in left:
        process.kill()
    assert not described


def _has_ended(process):
    """A sandbox can end between the listing and the look at it. Our own zombies count as left."""
    with suppress(psutil.NoSuchProcess):
        return is_gone(process) and process.ppid() != os.getpid()
    return True


class Services(ExitStack):
    """Background commands around one address. They are killed on the way out."""

    def __init__(self, folder):
        super().__init__()
        self.address = free_address()
        self._folder = folder
        self._numbers = count()

    def start(self, *arguments, env=None, prefix=()):
        """The process. Its `log()` is all that it and its children have printed."""
        path = self._folder / f"{arguments[0]}-{next(self._numbers)}.log"
        with path.open("wb") as log:
            process = subprocess.Popen(
                [*prefix, *LAHAR, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._folder,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | (env or {}),
                start_new_session=True,
            )
        process.log = lambda: path.read_text(errors="replace")
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def scheduler(self, settings=""):
        return self.start("scheduler", "--listen", self.address, "--config", self._file(settings))

    def worker(self, name, settings='device = "cpu"', env=None, connect=None):
        flags = [
            "--connect",
            connect or self.address,
            "--name",
            name,
            "--config",
            self._file(settings),
        ]
        return self.start("worker", *flags, env=env)

    def wait_for(self, *names):
        """Until exactly these workers have joined. Returns them."""
        with connect(self.address, timeout_s=PATIENCE_S) as client:
            eventually(lambda: [w.name for w in client.status().workers] == list(names))
            return client.status().workers

    def _file(self, settings):
        path = self._folder / f"{next(self._numbers)}.toml"
        path.write_text(settings)
        return path
