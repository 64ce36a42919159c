"""The fields of the two kinds of request. Every API is translated into one of them."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from lahar.models.formats.offer import Schema

MAX_CHOICES = 128
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_BIASES = 1024
MAX_TOOLS = 512
MAX_STOP_TOKENS = 256

_NO_LIMIT = 2**31 - 1
_ONLY_TEXT = 'only parts such as {"type": "text", "text": "…"} can be read'


def _unlimited(value: object) -> object:
    """llama.cpp's -1 is no limit, and its -2 is the end of the context."""
    return _NO_LIMIT if type(value) is int and value in (-1, -2) else value


_Length = Annotated[int, Field(ge=1), BeforeValidator(_unlimited)]
_Count = Annotated[int, Field(ge=0, le=_NO_LIMIT)]
_Repetition = Annotated[float, Field(ge=0.01, le=100)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_LENGTH_NAMES = AliasChoices("max_tokens", "max_new_tokens", "max_output_tokens", "num_predict")
_Alternatives = Annotated[int, Field(ge=0, le=20)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_Effort = Annotated[str, Field(max_length=32)]


class Fields(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError("expected an object")
        return {name: value for name, value in fields.items() if value is not None}


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _joined(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        match part:
            case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)} | str(text):
                texts.append(text)
            case {"type": str(kind)} if not kind.endswith("text") and kind.isascii():
                raise ValueError(f"{kind[:40]} parts are not supported; {_ONLY_TEXT}")
            case _:
                raise ValueError(_ONLY_TEXT)
    return "\n".join(texts)


class StreamOptions(Fields):
    include_usage: bool = False


class JsonSchema(Fields):
    value: Schema = Field(default={}, alias="schema")
    strict: bool = False


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_its_schema_in_place(cls, fields: object) -> object:
        """llama.cpp takes it a level higher. Ignored there, it would leave the answer free."""
        match fields:
            case {"json_schema": {"schema": dict()}}:
                return fields
            case {"type": "text"}:
                return fields
            case {"type": "json_object", "schema": dict(schema)} if not schema:
                return fields
            case {"schema": dict()}:
                return {"type": "json_schema", "json_schema": fields}
            case {"json_schema": {"type": _} | {"properties": _} as schema}:
                return {"type": "json_schema", "json_schema": {"schema": schema}}
        return fields

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("the type json_schema needs the field json_schema")
        return self

    @property
    def demanded(self) -> Schema | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.value
        return {"type": "object"} if self.type == "json_object" else None


class Prediction(Fields):
    content: Annotated[str, BeforeValidator(_joined)]


class GenerationRequest(Fields):
    """A sampling setting that is None takes the model's own default."""

    max_tokens: _Length | None = Field(None, validation_alias=_LENGTH_NAMES)
    max_completion_tokens: _Length | None = None
    n_predict: _Length | None = None
    min_tokens: _Count = Field(0, validation_alias=AliasChoices("min_tokens", "min_new_tokens"))
    n: int = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: _Repetition | None = None
    repeat_penalty: _Repetition | None = None
    repeat_last_n: Annotated[int, Field(ge=-1, le=_NO_LIMIT)] | None = None
    logit_bias: dict[int, float] = {}
    text_bias: Annotated[dict[_Stop, _Bias], Field(max_length=MAX_BIASES)] = {}
    """The entries of a `logit_bias` list that give text in place of an id."""
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = Field(
        None, validation_alias=AliasChoices("seed", "random_seed")
    )
    stop: Annotated[list[_Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed)] = Field(
        [], validation_alias=AliasChoices("stop", "stop_sequences")
    )
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_STOP_TOKENS)] = []
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    json_schema: Schema | None = None
    grammar: str = ""
    regex: Annotated[str, Field(min_length=1)] | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    prediction: Prediction | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def length(self) -> int | None:
        """Clients of llama.cpp send an `n_predict` of -1 by default, even beside a limit."""
        if self.n_predict and (self.n_predict != _NO_LIMIT or not self._has_other_limit):
            return self.n_predict
        return self.max_completion_tokens or self.max_tokens

    @property
    def _has_other_limit(self) -> bool:
        return bool({"max_tokens", "max_completion_tokens"} & self.model_fields_set)


class CompletionRequest(GenerationRequest):
    prompts: list[str | list[int]] = Field(alias="prompt")
    max_tokens: Annotated[int, Field(ge=0), BeforeValidator(_unlimited)] | None = Field(
        16, validation_alias=_LENGTH_NAMES
    )
    logprobs: _Alternatives | None = None
    echo: bool = False
    best_of: int | None = None

    @field_validator("prompts", mode="plain")
    @classmethod
    def _one_or_several(cls, value: object) -> list[str | list[int]]:
        def is_prompt(value: object) -> bool:
            is_ids = isinstance(value, list) and all(type(id) is int for id in value)
            return is_ids or isinstance(value, str)

        prompts = [value] if is_prompt(value) else value
        if not isinstance(prompts, list) or not all(map(is_prompt, prompts)):
            raise ValueError("expected a string, a list of token ids, or a list of either")
        return prompts


def _system_for_developer(role: str) -> str:
    return "system" if role == "developer" else role


class Call(Fields):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Fields):
    id: str = ""
    function: Call


class ChatMessage(Fields):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"],
        AfterValidator(_system_for_developer),
    ]
    content: Annotated[str, BeforeValidator(_joined)] = ""
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_its_content(self) -> "ChatMessage":
        if self.role == "user" and "content" not in self.model_fields_set:
            raise ValueError("a user's message needs content")
        return self


class Function(Fields):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
    description: str = ""
    parameters: Schema = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class TemplateOptions(Fields):
    model_config = ConfigDict(extra="allow")

    enable_thinking: bool | None = None
    reasoning_effort: _Effort | None = None

    @model_validator(mode="after")
    def _leaves_the_conversation_alone(self) -> "TemplateOptions":
        for name in ("messages", "tools", "add_generation_prompt", "self"):
            if name in (self.model_extra or ()):
                raise ValueError(f"{name} cannot be set here")
        return self


class ChatRequest(GenerationRequest):
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    enable_thinking: bool | None = None
    reasoning_effort: _Effort | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _is_a_known_choice(cls, choice: object) -> object:
        match choice:
            case "none" | "auto" | "required" | {"function": {"name": str()}}:
                return choice
            case {"type": "allowed_tools"}:
                raise ValueError("allowed_tools is not supported; send only those tools")
        raise ValueError('expected "none", "auto", "required" or the name of a function to call')
