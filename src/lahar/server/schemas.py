"""The fields of the two kinds of request."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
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

_Length = Annotated[int, Field(ge=1)]
_Alternatives = Annotated[int, Field(ge=0, le=20)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_Effort = Annotated[str, Field(max_length=32)]
_TokenKey = Annotated[int, Field(strict=False, ge=0)]


class _Fields(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError("expected an object")
        return {name: value for name, value in fields.items() if value is not None}


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _few_biases(value: object) -> object:
    """Pydantic counts a dict only after it has checked every entry, and holds the GIL meanwhile."""
    if isinstance(value, dict) and len(value) > MAX_BIASES:
        raise ValueError(f"its {len(value):,} entries are over the limit of {MAX_BIASES:,}")
    return value


class StreamOptions(_Fields):
    include_usage: bool = False


class JsonSchema(_Fields):
    value: Schema = Field(default={}, alias="schema")


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_no_stray_schema(cls, fields: object) -> object:
        """Ignored as unknown fields are, it would leave the answer free."""
        match fields:
            case {"json_schema": {"schema": dict()}}:
                return fields
            case {"schema": dict()} | {"json_schema": {"type": _} | {"properties": _}}:
                raise ValueError("use the type json_schema, with the schema in json_schema.schema")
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


class GenerationRequest(_Fields):
    max_tokens: _Length | None = None
    max_completion_tokens: _Length | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    top_p: _Share = 1.0
    min_p: _Share = 0.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: Annotated[
        dict[_TokenKey, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_few_biases)
    ] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[_Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed)] = []
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class CompletionRequest(GenerationRequest):
    prompts: list[str | list[int]] = Field(alias="prompt")
    max_tokens: _Length | None = 16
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


def _joined(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                raise ValueError('only parts such as {"type": "text", "text": "…"} are supported')
    return "\n".join(texts)


def _system_for_developer(role: str) -> str:
    return "system" if role == "developer" else role


class Call(_Fields):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(_Fields):
    id: str = ""
    function: Call


class ChatMessage(_Fields):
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


class Function(_Fields):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
    description: str = ""
    parameters: Schema = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(_Fields):
    type: Literal["function"] = "function"
    function: Function


class TemplateOptions(_Fields):
    model_config = ConfigDict(extra="forbid")

    enable_thinking: bool | None = None
    reasoning_effort: _Effort | None = None


class ChatRequest(GenerationRequest):
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: _Effort | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _is_a_known_choice(cls, choice: object) -> object:
        match choice:
            case "none" | "auto" | "required" | {"function": {"name": str()}}:
                return choice
        raise ValueError('expected "none", "auto", "required" or the name of a function to call')
