"""From the bytes of a body to a validated request."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pydantic import ValidationError

from lahar.models.formats.json_text import TooDeepError, read_json
from lahar.protocol.errors import explain
from lahar.server.dialects import in_our_words
from lahar.server.errors import ApiError, unsupported
from lahar.server.schemas import Fields

_Request = TypeVar("_Request", bound=Fields)

# Parameters of OpenAI's, vLLM's and llama.cpp's that would change the answer, each with the
# values at which it does nothing. Any other unknown parameter is ignored.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "function_call": ("none",),
    "functions": ([],),
    "include_stop_str_in_output": (False,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "prompt_logprobs": (),
    "skip_special_tokens": (True,),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "web_search_options": (),
    "xtc_probability": (0,),
}


def read_object(body: bytes | bytearray) -> dict[str, Any]:
    try:
        fields = read_json(body)
    except TooDeepError as error:
        raise ApiError(str(error)) from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError("the body must be a JSON object")
    return fields


def validated(kind: type[_Request], fields: dict[str, Any]) -> _Request:
    refuse_unsupported(
        fields, {n: v for n, v in _UNSUPPORTED.items() if n not in kind.model_fields}
    )
    return checked(kind, in_our_words(fields))


def checked(kind: type[_Request], fields: dict[str, Any]) -> _Request:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        place = error.errors(include_input=False)[0]["loc"]
        raise ApiError(explain(error), param=str(place[0]) if place else None) from None


def refuse_unsupported(fields: dict[str, Any], harmless: Mapping[str, Sequence[object]]) -> None:
    for name, values in harmless.items():
        if fields.get(name) not in (None, *values):
            raise unsupported(name)
