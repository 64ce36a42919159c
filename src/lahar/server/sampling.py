"""Joins a request's sampling settings with its model's defaults."""

import secrets
from collections.abc import Mapping
from typing import Any

from lahar.models.sampling_defaults import LLAMA_CPP_WINDOW
from lahar.protocol.steps import Sampling
from lahar.server.schemas import GenerationRequest

_PLAIN = {"temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty"}
# llama.cpp's, as a signed and as an unsigned number.
_RANDOM_SEEDS = (None, -1, 2**32 - 1)


def sampling_of(
    request: GenerationRequest, defaults: Mapping[str, Any], biases: dict[int, float]
) -> Sampling:
    fields = {
        "temperature": 1.0,
        **defaults,
        **request.model_dump(include=_PLAIN, exclude_none=True),
    }
    fields["top_k"] = max(fields.get("top_k", 0), 0)
    if fields.get("top_p") == 0:
        fields |= {"top_k": 1, "top_p": 1}
    seed = secrets.randbits(64) if request.seed in _RANDOM_SEEDS else request.seed
    fields |= _repetition(request, defaults) | {"seed": seed, "logit_bias": biases}
    return Sampling.model_validate(fields)


def _repetition(request: GenerationRequest, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Each name keeps its server's meaning: llama.cpp's has a window, and vLLM's has none."""
    found: dict[str, Any] = {}
    if request.repetition_penalty is not None:
        found = {"repetition_penalty": request.repetition_penalty, "repetition_window": None}
    if request.repeat_penalty is not None and found.get("repetition_penalty", 1) == 1:
        window = defaults.get("repetition_window", LLAMA_CPP_WINDOW)
        found = {"repetition_penalty": request.repeat_penalty, "repetition_window": window}
    if request.repeat_last_n == 0:
        found["repetition_penalty"] = 1
    elif request.repeat_last_n:
        found["repetition_window"] = max(request.repeat_last_n, 0) or None
    return found
