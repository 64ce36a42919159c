"""Inside a sandbox: runs the front end's calls, and dies if one passes its budget.

Parsers, templates and grammars run users' input, some in native code that nothing can interrupt.
So the budgets are kept from outside, and the front end tells the client which one was passed.
"""

import os
import pickle
import struct
import sys
import traceback
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from lahar.server.errors import ApiError

LENGTH = struct.Struct("=Q")
"""Comes before each pickle that a sandbox sends."""

CLOCK_FACTOR = 20
"""A library that deadlocks uses no processor time, so the clock sets a far looser limit too."""

_SPENT_BYTES = 64 * 2**20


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


class Limits(Protocol):
    """What a sandbox can do to hold itself to a budget."""

    def set_timers(self, seconds: float) -> None:
        """0 stops them."""

    def cap_memory(self, more_bytes: int) -> None: ...

    def peak_bytes(self) -> int: ...


_confined: tuple[BinaryIO, Limits] | None = None
_seconds = 0.0


def spend(budget: Budget) -> None:
    """Puts what follows on this budget. Outside a sandbox it does nothing."""
    global _seconds
    if _confined:
        answers, limits = _confined
        send(answers, budget)
        _seconds = budget.seconds
        limits.set_timers(_seconds)
        limits.cap_memory(budget.mebibytes * 2**20)


def answer_calls(calls: BinaryIO, answers: BinaryIO, resident: object, limits: Limits) -> None:
    global _confined
    _confined, first_peak = (answers, limits), limits.peak_bytes()
    # A library's last words would hold the user's text.
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), sys.stderr.fileno())
    while True:
        method, arguments = pickle.load(calls)
        limits.set_timers(_seconds)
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
        limits.set_timers(0)
        send(answers, Outcome(result, error, limits.peak_bytes() - first_peak > _SPENT_BYTES))
        del arguments, result, error


def send(answers: BinaryIO, message: Budget | Outcome) -> None:
    data = pickle.dumps(message)
    answers.write(LENGTH.pack(len(data)) + data)
    answers.flush()
