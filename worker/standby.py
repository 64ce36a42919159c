"""Worker processes that wait on stdin to be told what to do.

A command starts one before its own imports, so that both import at once. So this imports little.
"""

import atexit
import os
import subprocess

from lahar.protocol.system import child_options

_waiting: list[subprocess.Popen[bytes]] = []


def start_one_early() -> None:
    _waiting.append(take())
    atexit.register(dismiss)


def take() -> subprocess.Popen[bytes]:
    """The one that was started early, or else a new one."""
    if _waiting:
        return _waiting.pop()
    return subprocess.Popen(**child_options("lahar.worker", env=os.environ))


def dismiss() -> None:
    """Ends one that turned out not to be needed."""
    while _waiting:
        with _waiting.pop() as process:
            process.kill()
