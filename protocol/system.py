"""What differs between Linux, Windows and macOS."""

import ctypes
import io
import math
import mmap
import os
import platform
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import psutil

from lahar.protocol.cgroups import cpu_quotas

if TYPE_CHECKING:
    from lahar.protocol.values import Array

UNIX_FAMILY: int = getattr(socket, "AF_UNIX", 0)
HAS_UNIX_SOCKETS = bool(UNIX_FAMILY) and sys.platform != "win32"

if sys.platform == "win32":
    GET_VULKAN_LOADER = "It comes with your GPU's driver, so install that from its maker's site"
    GET_VULKAN_DRIVER = "Install your GPU's driver from NVIDIA, AMD or Intel, not Windows Update"
elif sys.platform == "darwin":
    GET_VULKAN_LOADER = (
        "Run `brew install vulkan-loader molten-vk`, and add `$(brew --prefix)/lib` to "
        "DYLD_LIBRARY_PATH"
    )
    GET_VULKAN_DRIVER = "Install MoltenVK, with `brew install molten-vk`"
else:
    GET_VULKAN_LOADER = "On Debian or Ubuntu, run `sudo apt install libvulkan1 mesa-vulkan-drivers`"
    GET_VULKAN_DRIVER = (
        "Install your GPU's (on Debian or Ubuntu, mesa-vulkan-drivers covers AMD and Intel). In a "
        "container, pass the GPU in: --device /dev/dri, or --gpus all with "
        "NVIDIA_DRIVER_CAPABILITIES=all"
    )


def child_options(module: str, *, env: Mapping[str, str]) -> dict[str, Any]:
    """For `Popen`: runs a module with pipes on stdin and stdout, out of reach of Ctrl-C."""
    python, apart = sys.executable, dict[str, Any](start_new_session=True)
    if sys.platform == "win32":
        # A virtual environment's python.exe only launches the real one, under another pid.
        env = {**env, "__PYVENV_LAUNCHER__": python}
        python = getattr(sys, "_base_executable", python)
        apart = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    # -P keeps the user's files in the current folder from shadowing modules.
    command = [python, "-P", "-m", module]
    return {
        "args": command,
        "env": env,
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
    } | apart


def taken_from(descriptor: int, mode: str) -> BinaryIO:
    """A child's private copy of its stdin or stdout, which then lead nowhere.

    On Windows a library that looks at stdin as it loads would wait for any read of it to end.
    """
    own = os.dup(descriptor)
    with Path(os.devnull).open("r+b") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
    return os.fdopen(own, f"{mode}b")  # type: ignore[return-value]


def write_any_text() -> None:
    """Keeps stdout from losing, or failing on, a character that its encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows gives its console Unicode, but a pipe or a file an 8-bit code page.
        is_legacy = sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING")
        sys.stdout.reconfigure(encoding="utf-8" if is_legacy else None, errors="backslashreplace")


if sys.platform == "win32":
    TERMINATION = signal.SIGBREAK
    """Asks a service to end in good order."""
    READ_ONLY = os.O_RDONLY | os.O_BINARY
    _seeking = threading.Lock()

    def read_at(descriptor: int, target: "Array", offset: int) -> int:
        with _seeking, io.FileIO(descriptor, closefd=False) as file:
            file.seek(offset)
            return file.readinto(target.data) or 0

    def extend(file: BinaryIO, size: int) -> None:
        """`truncate` would write out every zero."""
        if size:
            mmap.mmap(file.fileno(), size).close()

    def disk_bytes(status: os.stat_result) -> int:
        return status.st_size

    def inheriting(listener: socket.socket) -> dict[str, Any]:
        return {}

    def shared_with(listener: socket.socket, pid: int) -> Any:
        return listener.share(pid)

    def adopted(shared: Any) -> socket.socket:
        return socket.fromshare(shared)

    def allow_open_files(count: int) -> None:
        """Sockets have no such limit here."""

    def is_overloaded() -> bool:
        """Windows keeps no load average."""
        return psutil.cpu_percent(interval=0.1) > 90

else:
    import resource

    TERMINATION = signal.SIGTERM
    # Opening a pipe would otherwise wait for a writer.
    READ_ONLY = os.O_RDONLY | os.O_NONBLOCK

    def read_at(descriptor: int, target: "Array", offset: int) -> int:
        return os.preadv(descriptor, [target.data], offset)

    def extend(file: BinaryIO, size: int) -> None:
        file.truncate(size)

    def disk_bytes(status: os.stat_result) -> int:
        return status.st_blocks * 512

    def inheriting(listener: socket.socket) -> dict[str, Any]:
        """For `Popen`. The child then calls `adopted` on what `shared_with` gives."""
        return {"pass_fds": [listener.fileno()]}

    def shared_with(listener: socket.socket, pid: int) -> Any:
        return listener.fileno()

    def adopted(shared: Any) -> socket.socket:
        return socket.socket(fileno=shared)

    def allow_open_files(count: int) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = count if hard == resource.RLIM_INFINITY else min(count, hard)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

    def is_overloaded() -> bool:
        return os.getloadavg()[0] > (os.cpu_count() or 1)


def return_freed_memory() -> None:
    """glibc keeps what threads have freed, which after a compile is hundreds of megabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def usable_cores() -> int:
    """macOS cannot confine a process to some of them."""
    allowed = len(getattr(psutil.Process(), "cpu_affinity", list)()) or os.cpu_count() or 1
    return min([allowed, *map(math.ceil, cpu_quotas())])
