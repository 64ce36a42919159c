"""Turns a request into work for the engine. All of it can be slow, so it runs in a thread."""

import hashlib
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from lahar.models import Model, TextStream
from lahar.protocol.errors import ModelError
from lahar.protocol.steps import Sampling
from lahar.server.bodies import read_json, read_request
from lahar.server.call_formats import MARKERS, XML, CallFormat, format_of
from lahar.server.call_parser import CallParser
from lahar.server.errors import ApiError, unsupported
from lahar.server.grammars import Grammar, Grammars
from lahar.server.reasoning import Reasoning, ReasoningParser, reasoning_of
from lahar.server.schemas import (
    MAX_CHOICES,
    Call,
    ChatRequest,
    CompletionRequest,
    Function,
    GenerationRequest,
    Message,
    Tool,
)
from lahar.server.xml_call_parser import XmlCallParser
from lahar.server.xml_parameters import Signature

# Far apart, so that neighbouring seeds share no choices.
_SEED_STRIDE = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Task:
    """What one choice is generated from, and read with."""

    prompt: list[int]
    sampling: Sampling
    grammar: Grammar | None
    decoder: TextStream
    parser: CallParser | XmlCallParser | None = None
    reasoning: ReasoningParser | None = None
    echo: str = ""


@dataclass(frozen=True)
class Job:
    request: GenerationRequest
    tasks: list[Task]
    """`n` for each prompt."""
    logprobs: int | None
    stop_tokens: frozenset[int]


class Planner:
    def __init__(self, model: Model) -> None:
        self._tokenizer = tokenizer = model.tokenizer
        self._vocabulary_size = size = model.vocabulary_size
        self._grammars = Grammars(tokenizer, size)
        self._longest_token = max(len(tokenizer.spell(id)) for id in range(size))
        self._format = (
            format_of(tokenizer.template.for_tools.source) if tokenizer.template else None
        )
        self._reasoning = reasoning_of(tokenizer.template.source) if tokenizer.template else None

    def completion(self, body: bytes, context: int) -> Job:
        request = read_request(CompletionRequest, body)
        if request.best_of not in (None, request.n):
            raise unsupported("best_of", "use n")
        if request.echo and request.logprobs is not None:
            raise unsupported("echo", "a prompt has no logprobs, so ask for one or the other")
        if len(request.prompts) * request.n > MAX_CHOICES:
            raise ApiError(f"n times the prompts is over the limit of {MAX_CHOICES}", param="n")
        schema = request.response_format.demanded
        grammar = None if schema is None else self._grammars.for_json(schema)
        tasks = []
        for given in request.prompts:
            prompt = self._prompt(given, context, "prompt", add_special=True)
            echo = self._tokenizer.decode(prompt) if request.echo else ""
            decoder = partial(self._continuing, prompt)
            tasks += [replace(t, echo=echo) for t in self._tasks(request, prompt, grammar, decoder)]
        return self._job(request, tasks, request.logprobs)

    def chat(self, body: bytes, context: int) -> Job:
        request = read_request(ChatRequest, body)
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        functions = _callable(request)
        if functions and not self._format:
            raise ApiError(
                "this model's chat template has no Hermes, Qwen, Llama 3 or Mistral tool calls",
                param="tools",
            )
        text = self._render(request, request.tools if functions else [])
        # The template writes its own BOS.
        prompt = self._prompt(text, context, "messages", add_special=False)
        reasoning = self._reasoning.after(text) if self._reasoning else None
        tags = (reasoning.opener, reasoning.closer) if reasoning else ()
        shown = (*tags, *(MARKERS if functions else ()))
        decoder = partial(self._tokenizer.stream, showing=shown)
        if functions and self._format:
            tasks = self._calling_tasks(
                request, prompt, self._format, functions, reasoning, decoder
            )
        else:
            schema = request.response_format.demanded
            grammar = None if schema is None else self._grammars.for_json(schema, reasoning)
            tasks = self._tasks(request, prompt, grammar, decoder)
        if reasoning:
            tasks = [replace(task, reasoning=ReasoningParser(reasoning)) for task in tasks]
        return self._job(request, tasks, request.top_logprobs if request.logprobs else None)

    def _calling_tasks(
        self,
        request: ChatRequest,
        prompt: list[int],
        format: CallFormat,
        functions: list[Function],
        reasoning: Reasoning | None,
        decoder: Callable[[], TextStream],
    ) -> list[Task]:
        is_required, schema = request.tool_choice != "auto", request.response_format.demanded
        only_one = isinstance(request.tool_choice, Tool) or not request.parallel_tool_calls
        grammar = None
        if is_required or schema is not None or any(function.strict for function in functions):
            grammar = self._grammars.for_calls(
                format,
                functions,
                reasoning,
                only_one=only_one,
                is_required=is_required,
                otherwise=schema,
            )
        parser: Callable[..., CallParser | XmlCallParser]
        if format is XML:
            signatures = {
                function.name: Signature(function.parameters, is_required or function.strict)
                for function in functions
            }
            parser = partial(XmlCallParser, signatures, may_be_json=schema is not None)
        else:
            parser = partial(CallParser, format, {function.name for function in functions})
        return [
            replace(task, parser=parser(only_one=only_one))
            for task in self._tasks(request, prompt, grammar, decoder)
        ]

    def _tasks(
        self,
        request: GenerationRequest,
        prompt: list[int],
        grammar: Grammar | None,
        decoder: Callable[[], TextStream],
    ) -> list[Task]:
        self._check_ids(list(request.logit_bias), "logit_bias")
        seed = secrets.randbits(64) if request.seed is None else request.seed
        return [
            Task(
                prompt,
                _sampling(request, (seed + choice * _SEED_STRIDE) % 2**64),
                grammar.copy() if grammar else None,
                decoder(),
            )
            for choice in range(request.n)
        ]

    def _job(self, request: GenerationRequest, tasks: list[Task], logprobs: int | None) -> Job:
        stops = frozenset() if request.ignore_eos else self._tokenizer.stop_tokens
        return Job(request, tasks, logprobs, stops)

    def _continuing(self, prompt: list[int]) -> TextStream:
        """A continuation keeps its leading space, unless the prompt has no text."""
        decoder = self._tokenizer.stream()
        for token in islice(filter(self._tokenizer.visible, prompt), 1):
            decoder.push(token)
            decoder.flush()
        return decoder

    def _render(self, request: ChatRequest, tools: list[Tool]) -> str:
        if (template := self._tokenizer.template) is None:
            raise ApiError("this model has no chat template; use /v1/completions", param="messages")
        has_short_ids = bool(self._format and self._format.has_short_ids)
        messages = [_for_template(message, has_short_ids) for message in request.messages]
        described = [tool.model_dump(exclude={"function": {"strict"}}) for tool in tools]
        options = request.chat_template_kwargs.model_dump(exclude_none=True)
        try:
            return template.render(messages, described or None, **options)
        except ModelError as error:
            raise ApiError(str(error), param="messages") from None

    def _prompt(
        self, given: str | list[int], context: int, param: str, *, add_special: bool
    ) -> list[int]:
        def too_long(size: str) -> ApiError:
            return ApiError(
                f"the prompt has {size}, which leaves no room in the limit of {context:,} tokens "
                "of context; shorten it, or raise the server's --context",
                param=param,
                code="context_length_exceeded",
            )

        if isinstance(given, str):
            if len(given) > context * self._longest_token:
                raise too_long(f"{len(given):,} characters")
            given = self._tokenizer.encode(given, add_special=add_special)
        if len(given) >= context:
            raise too_long(f"{len(given):,} tokens")
        if not given:
            raise ApiError("the prompt is empty", param=param)
        self._check_ids(given, param)
        return given

    def _check_ids(self, ids: list[int], param: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self._vocabulary_size:
            raise ApiError(
                f"{param}: token ids must be from 0 to {self._vocabulary_size - 1}", param=param
            )


def _sampling(request: GenerationRequest, seed: int) -> Sampling:
    return Sampling(
        temperature=request.temperature,
        top_k=max(request.top_k, 0) if request.top_p else 1,
        top_p=request.top_p or 1,
        min_p=request.min_p,
        seed=seed,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        logit_bias=request.logit_bias,
    )


def _callable(request: ChatRequest) -> list[Function]:
    functions, choice = [tool.function for tool in request.tools], request.tool_choice
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("none", "auto"):
        raise ApiError("tool_choice asks for a function that is not in tools", param="tool_choice")
    return [] if choice == "none" else functions


def _for_template(message: Message, has_short_ids: bool) -> dict[str, Any]:
    """Templates test whether a key is there, and take arguments as an object."""

    def id_of(id: str) -> str:
        if not has_short_ids or (len(id) == 9 and id.isalnum()):
            return id
        return hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]

    fields = message.model_dump(
        include={"role", "content", "reasoning_content", "name"}, exclude_none=True
    )
    if message.tool_call_id is not None:
        fields["tool_call_id"] = id_of(message.tool_call_id)
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": id_of(call.id), "type": "function", "function": _parsed(call.function)}
            for call in message.tool_calls
        ]
    return fields


def _parsed(call: Call) -> dict[str, Any]:
    arguments = call.arguments
    if isinstance(arguments, str):
        # A call that was cut short comes back as it was given.
        with suppress(ValueError):
            arguments = read_json(arguments or "{}")
    return {"name": call.name, "arguments": arguments}
