"""Inside a sandbox: runs the front end's calls, and dies if one passes its budget.

Parsers, templates and grammars run users' input, some in native code that nothing can interrupt.
So the kernel holds them to their budgets, and the front end tells the client which one was passed.
"""

import os
import pickle
import resource
import signal
import socket
import struct
import sys
import traceback
from contextlib import suppress
from typing import NamedTuple

import psutil

from lahar.server.errors import ApiError

LENGTH = struct.Struct("=Q")
"""Comes before each pickle that a sandbox sends."""

_SPENT_BYTES = 64 * 2**20
# Streams come first, yet a sandbox still gets a quarter of a core that it shares.
_NICENESS = 5
_CLOCK_FACTOR = 20


class Budget(NamedTuple):
    work: str
    param: str | None
    """The field of the request that is at fault."""
    seconds: float
    """Of processor time, for this call, and anew for each later one."""
    mebibytes: int

    def refusal(self) -> ApiError:
        return ApiError(
            f"{self.work} passed its limit of {self.seconds:g} s or {self.mebibytes:,} MiB, or is "
            "nested too deeply; make it smaller or simpler",
            param=self.param,
            code="too_complex",
        )


class Outcome(NamedTuple):
    result: object
    error: Exception | None
    is_spent: bool
    """Whether the sandbox has grown, and should be replaced."""


_front_end: socket.socket | None = None
_seconds = 0.0


def spend(budget: Budget) -> None:
    """Puts what follows on this budget. Outside a sandbox it does nothing."""
    global _seconds
    if _front_end:
        _send(_front_end, budget)
        _seconds = budget.seconds
        _set_timers(_seconds)
        most = psutil.Process().memory_info().vms + budget.mebibytes * 2**20
        with suppress(ValueError):  # The system's own limit is lower.
            resource.setrlimit(
                resource.RLIMIT_AS, (most, resource.getrlimit(resource.RLIMIT_AS)[1])
            )


def answer_calls(front_end: socket.socket, resident: object) -> None:
    global _front_end
    _front_end, calls, first_peak = front_end, front_end.makefile("rb"), _peak_bytes()
    os.nice(_NICENESS)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A library's last words would hold the user's text.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    while True:
        method, arguments = pickle.load(calls)
        _set_timers(_seconds)
        result = None
        error: Exception | None = None
        try:
            result = method(resident, *arguments)
        except ApiError as refusal:
            error = refusal
        except (MemoryError, RecursionError):
            return
        except Exception:
            error = RuntimeError(traceback.format_exc())
        _set_timers(0)
        _send(front_end, Outcome(result, error, _peak_bytes() - first_peak > _SPENT_BYTES))
        del arguments, result, error


def _set_timers(seconds: float) -> None:
    """A library that deadlocks uses no processor time, so the clock sets a far looser limit too."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, _CLOCK_FACTOR * seconds)


def _send(front_end: socket.socket, message: Budget | Outcome) -> None:
    data = pickle.dumps(message)
    front_end.sendall(LENGTH.pack(len(data)) + data)


def _peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
