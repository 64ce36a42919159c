"""Errors whose message is meant for the user: it names the cause and, where there is one, a fix."""

from pydantic import ValidationError

_MAX_PROBLEMS_SHOWN = 3


class LaharError(Exception):
    """The base of every error that Lahar raises on purpose."""


class GraphError(LaharError):
    """A graph is malformed, mis-shaped or cyclic, or its inputs do not fit it."""


class ModelError(LaharError):
    """A checkpoint is missing, damaged or of a kind that Lahar cannot run."""


def explain(error: ValidationError) -> str:
    """Pydantic's findings on one line, without echoing the rejected input."""
    problems = [
        f"{'.'.join(str(part)[:60] for part in problem['loc'])}: {problem['msg'][:200]}"
        for problem in error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS_SHOWN]
    ]
    return "; ".join(problem.removeprefix(": ") for problem in problems).replace(
        "Value error, ", ""
    )
