"""From the bytes of a body to a validated request."""

from typing import TypeVar

from pydantic import ValidationError

from lahar.models.formats.json_text import TooDeepError, read_json
from lahar.protocol.errors import explain
from lahar.server.errors import ApiError, unsupported
from lahar.server.schemas import GenerationRequest

_Request = TypeVar("_Request", bound=GenerationRequest)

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
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "min_tokens": (0,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "n_predict": (-1,),
    "prompt_logprobs": (),
    "repeat_penalty": (1,),
    "repetition_penalty": (1,),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "structured_outputs": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "web_search_options": (),
    "xtc_probability": (0,),
}


def read_request(kind: type[_Request], body: bytes | bytearray) -> _Request:
    try:
        fields = read_json(body)
    except TooDeepError as error:
        raise ApiError(str(error)) from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError("the body must be a JSON object")
    for name, harmless in _UNSUPPORTED.items():
        if name not in kind.model_fields and fields.get(name) not in (None, *harmless):
            raise unsupported(name)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        place = error.errors(include_input=False)[0]["loc"]
        raise ApiError(explain(error), param=str(place[0]) if place else None) from None
