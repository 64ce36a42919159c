"""Errors whose message is meant for the user: it names the cause and, where there is one, a fix."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

_MAX_PROBLEMS_SHOWN = 3


class LaharError(Exception):
    """The base of every error that Lahar raises on purpose."""


class GraphError(LaharError):
    """A graph is malformed, mis-shaped or cyclic, or its inputs do not fit it."""


class ModelError(LaharError):
    """A checkpoint is missing, damaged or of a kind that Lahar cannot run."""


class DeviceError(LaharError):
    """A device is lost or computes wrongly, so its worker cannot go on."""


@contextmanager
def sole_error() -> Iterator[None]:
    """Raises the one exception inside a nursery's exception group, rather than the group."""
    try:
        yield
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        raise error from error.__cause__


def explain(error: ValidationError) -> str:
    """Pydantic's findings on one line, without echoing the rejected input."""
    problems = [
        f"{'.'.join(str(part)[:60] for part in problem['loc'])}: {problem['msg'][:200]}"
        for problem in error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS_SHOWN]
    ]
    return "; ".join(problem.removeprefix(": ") for problem in problems).replace(
        "Value error, ", ""
    )
