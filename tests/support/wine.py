"""Lahar's wheel on Windows Python, under Wine. `make windows` installs them."""

import os
import shutil
import subprocess
import threading
from contextlib import contextmanager, suppress

import psutil

from support.commands import PATIENCE_S, is_gone
from support.tools import TOOLS, need

PYTHON = TOOLS / "windows" / "python.exe"
PREFIX = TOOLS / "wine"

# Wine lacks a part of WMI, without which `platform` can do, and one socket query that trio makes.
_SITE = """
import sys

sys.modules["_wmi"] = None
from trio._core import _io_windows

query = _io_windows._get_underlying_socket
_io_windows._get_underlying_socket = lambda sock, which=None: query(sock)
"""


def on_windows(path):
    return "Z:" + str(path).replace("/", "\\")


class Wine:
    def __init__(self, folder, display):
        (folder / "sitecustomize.py").write_text(_SITE)
        self._folder = folder
        self.env = os.environ | {
            "DISPLAY": f":{display}",
            "LANG": "C.UTF-8",
            "LC_ALL": "C.UTF-8",
            "LAHAR_CACHE": on_windows(folder / "the caché"),
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONPATH": on_windows(folder),
            # The same kernels are validated on Linux.
            "VK_INSTANCE_LAYERS": "",
            "WINEDEBUG": "-all",
            # NumPy needs more than Wine's C library has, and a crash must not wait for a user.
            "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=;ucrtbase=n,b",
            "WINEPREFIX": str(PREFIX),
        }

    def python(self, *arguments, stdin=b"", env=None, timeout=PATIENCE_S):
        """Its stdout, as bytes."""
        command = ["wine", PYTHON, *map(str, arguments)]
        env = self.env | (env or {})
        done = subprocess.run(
            command, input=stdin, capture_output=True, env=env, cwd=self._folder, timeout=timeout
        )
        assert done.returncode == 0, done.stderr.decode(errors="replace")
        return done.stdout

    def lahar(self, *arguments, **options):
        return self.python("-m", "lahar", *arguments, **options)

    @contextmanager
    def started(self, *arguments):
        """A command in the background. Its `log()` is all that it and its children printed."""
        command, said = ["wine", PYTHON, "-m", "lahar", *map(str, arguments)], []
        # Under Wine, Python does not start if its output is a file of Linux's.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, env=self.env, **pipes)
        threading.Thread(target=said.extend, args=[process.stdout], daemon=True).start()
        process.log = lambda: b"".join(said).decode(errors="replace")
        try:
            yield process
        finally:
            process.kill()
            process.wait()
            print(process.log())

    def pythons(self):
        """Wine's processes are not children of those that started them."""
        return [p for p in psutil.process_iter() if self._is_a_python(p)]

    def _is_a_python(self, process):
        with suppress(psutil.Error):
            is_python = process.name() == "python.exe" and not is_gone(process)
            return is_python and process.environ().get("WINEPREFIX") == str(PREFIX)
        return False


@contextmanager
def running_wine(folder):
    need(PYTHON.exists() and shutil.which("wine"), "no Windows Python; see `make windows`")
    PREFIX.mkdir(exist_ok=True)
    # Wine's Vulkan needs a display.
    screen = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp"]
    with subprocess.Popen(screen, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as xvfb:
        wine = Wine(folder, int(xvfb.stdout.readline()))
        quietly = {"env": wine.env, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        try:
            # Otherwise Wine's own services would start with the first command, and hold its pipes.
            subprocess.run(["wineserver", "--persistent"], **quietly)
            subprocess.run(["wine", "winecfg", "-v", "win10"], check=True, **quietly)
            yield wine
        finally:
            subprocess.run(["wineserver", "--kill"], **quietly)
            xvfb.terminate()
