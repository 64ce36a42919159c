"""The sampling settings that a checkpoint recommends, under the names of `Sampling`'s fields."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lahar.models.settings import Settings
from lahar.protocol.steps import Sampling

_COMMON = {name: name for name in ("top_k", "top_p", "min_p")}
_IN_FOLDER = _COMMON | {
    name: name
    for name in ("temperature", "repetition_penalty", "presence_penalty", "frequency_penalty")
}
_IN_GGUF = _COMMON | {
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
    "penalty_last_n": "repetition_window",
}
LLAMA_CPP_WINDOW = 64
"""The tokens that its repetition penalty looks back over, unless it is told otherwise."""


def folder_sampling(folder: Path) -> dict[str, Any]:
    given = Settings.from_json(folder / "generation_config.json", optional=True).values
    found = _valid({field: given.get(key) for key, field in _IN_FOLDER.items()})
    return found | {"temperature": 0.0} if given.get("do_sample") is False else found


def gguf_sampling(metadata: Settings) -> dict[str, Any]:
    given = {"penalty_last_n": LLAMA_CPP_WINDOW, **metadata.under("general.sampling.").values}
    if "penalty_repeat" not in given or given["penalty_last_n"] == 0:
        given |= {"penalty_repeat": None, "penalty_last_n": None}
    return _valid({field: given.get(key) for key, field in _IN_GGUF.items()})


def _valid(fields: dict[str, Any]) -> dict[str, Any]:
    """Files switch a setting off with values such as -1, so one that is out of range is absent."""
    found: dict[str, Any] = {}
    for name, value in fields.items():
        with suppress(ValidationError):
            found |= Sampling.model_validate({name: value}).model_dump(include={name})
    return {name: value for name, value in found.items() if value is not None}
