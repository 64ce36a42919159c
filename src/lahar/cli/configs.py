"""Reads the TOML files that configure services."""

import codecs
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import Field, ValidationError, field_validator

from lahar.protocol.errors import LaharError, explain
from lahar.protocol.values import Frozen
from lahar.scheduler.cluster.membership import MAX_WORKERS
from lahar.scheduler.config import SchedulerConfig
from lahar.worker.config import WorkerConfig

MAX_CONFIG_BYTES = 2**20
VERSION = 1

_Config = TypeVar("_Config", bound=Frozen)


class ClusterConfig(Frozen):
    """For `lahar up`."""

    scheduler: SchedulerConfig = SchedulerConfig()
    workers: tuple[WorkerConfig, ...] = Field(default=(), max_length=MAX_WORKERS)

    @field_validator("workers", mode="before")
    @classmethod
    def _is_a_list(cls, workers: object) -> object:
        if not isinstance(workers, list | tuple):
            raise ValueError("write a [[workers]] table for each worker")
        return workers


def read_config(kind: type[_Config], path: Path | None, **flags: object) -> _Config:
    """The file's settings, under the flags that were given."""
    settings = _read_toml(path) if path else {}
    if (version := settings.pop("version", VERSION)) not in (VERSION, str(VERSION)):
        raise LaharError(f"{path} has format version {version!r}; this Lahar reads {VERSION}")
    if unknown := settings.keys() - kind.model_fields.keys():
        known = ", ".join(kind.model_fields)
        raise LaharError(
            f"{path}: unknown setting {min(unknown)[:60]!r}; this command takes {known}"
        )
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return kind.model_validate(settings | given)
    except ValidationError as error:
        raise LaharError(f"{path}: {explain(error)}" if path else explain(error)) from None


def _read_toml(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise LaharError(f"{path} is larger than the 1 MiB limit on configs")
    # Windows PowerShell's `>` writes UTF-16.
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return tomllib.loads(data.decode("utf-16" if is_wide else "utf-8-sig"))
    except UnicodeDecodeError:
        raise LaharError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise LaharError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise LaharError(f"{path} is nested too deeply") from None
