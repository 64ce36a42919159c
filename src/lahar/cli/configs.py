"""Reads the TOML files that configure services."""

import json
import os
import tomllib
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import Field, ValidationError, ValidationInfo, field_validator

from lahar.protocol.errors import LaharError, explain
from lahar.protocol.paths import expanded
from lahar.protocol.values import Frozen
from lahar.scheduler.cluster.membership import MAX_WORKERS
from lahar.scheduler.config import SchedulerConfig
from lahar.scheduler.planning.hypothetical import Hypothetical
from lahar.worker.config import WorkerConfig

MAX_CONFIG_BYTES = 2**20
VERSION = 1

_Config = TypeVar("_Config", bound=Frozen)
_TABLES: dict[str, type[Frozen]] = {
    "scheduler": SchedulerConfig,
    "workers": WorkerConfig,
    "hypothetical": Hypothetical,
}


class ClusterConfig(Frozen):
    """For `lahar up`, `serve` and `plan`."""

    scheduler: SchedulerConfig = SchedulerConfig()
    workers: tuple[WorkerConfig, ...] = Field(default=(), max_length=MAX_WORKERS)
    hypothetical: tuple[Hypothetical, ...] = Field(default=(), max_length=MAX_WORKERS)

    @field_validator("workers", "hypothetical", mode="before")
    @classmethod
    def _is_a_list(cls, workers: object, info: ValidationInfo) -> object:
        if not isinstance(workers, list | tuple):
            raise ValueError(f"write a [[{info.field_name}]] table for each worker")
        return workers


def read_config(kind: type[_Config], path: Path | None, **flags: object) -> _Config:
    """The file's settings, under the flags that were given."""
    settings = _read_toml(path) if path else {}
    if (version := settings.pop("version", VERSION)) not in (VERSION, str(VERSION)):
        raise LaharError(f"{path} has format version {version!r}; this Lahar reads {VERSION}")
    if path:
        for table_kind, table, where in _tables(kind, settings):
            _check_keys(table_kind, table, f"{path}: ", where)
            _anchor_paths(table, path.parent)
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return kind.model_validate(settings | given)
    except ValidationError as error:
        raise LaharError(f"{path}: {explain(error)}" if path else explain(error)) from None


def _tables(
    kind: type[Frozen], settings: dict[str, Any]
) -> Iterator[tuple[type[Frozen], dict[str, Any], str]]:
    yield kind, settings, "this command"
    for name, inner in _TABLES.items() if kind is ClusterConfig else ():
        found = settings.get(name)
        for table in found if isinstance(found, list) else [found]:
            if isinstance(table, dict):
                yield inner, table, f"[{name}]"


def _check_keys(kind: type[Frozen], table: dict[str, Any], prefix: str, where: str) -> None:
    if unknown := table.keys() - kind.model_fields.keys():
        name = min(unknown)[:60]
        close = get_close_matches(name.lower(), kind.model_fields, 1)
        hint = f"did you mean {close[0]!r}? " if close else ""
        known = ", ".join(kind.model_fields)
        raise LaharError(f"{prefix}unknown setting {name!r}; {hint}{where} takes {known}")


def _anchor_paths(table: dict[str, Any], folder: Path) -> None:
    """A key file is beside the config. So is a model, unless the working folder has it."""
    if isinstance(key_file := table.get("key_file"), str):
        table["key_file"] = folder / expanded(key_file)
    if isinstance(models := table.get("model"), list):
        table["model"] = [_anchored(model, folder) for model in models]
    elif models:
        table["model"] = _anchored(models, folder)


def _anchored(model: object, folder: Path) -> object:
    if isinstance(model, str) and model:
        is_beside = os.path.exists(beside := folder / expanded(model))  # noqa: PTH110 (never raises)
        if is_beside and not os.path.exists(expanded(model)):  # noqa: PTH110
            return str(beside)
    return model


def _read_toml(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise LaharError(f"{path} is larger than the 1 MiB limit on configs")
    try:
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError:
        raise LaharError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise LaharError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise LaharError(f"{path} is nested too deeply") from None
