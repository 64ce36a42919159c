"""Prints the public names, flags and settings of the Lahar that it imports, as JSON."""

import dataclasses
import enum
import inspect
import json
import re
from typing import get_args

import typer

import lahar
from lahar.cli import app
from lahar.cli.configs import ClusterConfig

MADE_BY_LAHAR = ("Client", "Program", "Generation", "Feed", "Tokenizer", "TextStream")


def parameters(function):
    """As in its signature, without annotations."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(bare))


def members(kind):
    """Each with its parameters, its value if it is an enum's, or else None."""
    if issubclass(kind, enum.Enum):
        return {each.name: each.value for each in kind}
    bases = [base for base in kind.__mro__ if base.__module__.startswith("lahar")]
    names = {name for base in bases for name in [*inspect.get_annotations(base), *vars(base)]}
    if dataclasses.is_dataclass(kind) or kind.__name__.endswith(MADE_BY_LAHAR):
        names.discard("__init__")
    public = [name for name in sorted(names) if not re.match("_(?!_init__$)|model_", name)]
    return {name: described(getattr(kind, name, None)) for name in public}


def described(value):
    return parameters(value) if inspect.isfunction(value) or inspect.ismethod(value) else None


def names():
    for name in lahar.__all__:
        yield name, described(value := getattr(lahar, name))
        if inspect.isclass(value):
            yield from ((f"{name}.{member}", form) for member, form in members(value).items())


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield from (
            (f"{name} {flag}", each.default) for each in command.params for flag in each.opts
        )


def settings():
    for name, table in ClusterConfig.model_fields.items():
        kind, *_ = get_args(table.annotation) or [table.annotation]
        yield from (
            (f"{name}.{key}", repr(each.default)) for key, each in kind.model_fields.items()
        )


def interface():
    listing = {part.__name__: dict(part()) for part in (names, flags, settings)}
    return json.dumps(listing, indent=1)


if __name__ == "__main__":
    print(interface())
