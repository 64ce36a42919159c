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
    """Raises one exception in place of a nursery's exception group.

    Several tasks can meet the same trouble at once, so a `LaharError` beside another is dropped.
    """
    try:
        yield
    except BaseExceptionGroup as group:
        if sum(not isinstance(error, LaharError) for error in _leaves(group)) > 1:
            raise
        error = foremost(group)
        context = error.__context__
        try:
            raise error
        finally:
            error.__context__ = context


def foremost(group: BaseException) -> BaseException:
    """The first unforeseen error in it, or else the first of all."""
    return min(_leaves(group), key=lambda error: isinstance(error, LaharError))


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _leaves(member)
    else:
        yield error


def explain(error: ValidationError) -> str:
    """Pydantic's findings on one line, without echoing the rejected input."""
    problems = [
        f"{'.'.join(str(part)[:60] for part in problem['loc'])}: {problem['msg'][:200]}"
        for problem in error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS_SHOWN]
    ]
    return "; ".join(problem.removeprefix(": ") for problem in problems).replace(
        "Value error, ", ""
    )
