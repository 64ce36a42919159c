"""Turns a body into a prepared request. All of it can be slow, so it runs in a sandbox."""

import secrets
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from lahar.models.formats import CallFormat, ChatFormat, format_of
from lahar.models.formats.history import Message
from lahar.models.formats.json_text import read_json
from lahar.models.formats.offer import Function, Offer
from lahar.models.formats.reasoning import Reasoning
from lahar.protocol.errors import ModelError
from lahar.protocol.steps import Sampling
from lahar.protocol.values import Array
from lahar.server.bodies import read_request
from lahar.server.confinement import Budget, spend
from lahar.server.errors import ApiError, unsupported
from lahar.server.grammars import Grammar, Grammars
from lahar.server.launch import ModelCard
from lahar.server.prepared import Mask, Prepared, Prompt
from lahar.server.schemas import (
    MAX_CHOICES,
    Call,
    ChatMessage,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Tool,
)

_READING = Budget("reading the body", None, 5, 512)
_RENDERING = Budget("the model's chat template", "messages", 5, 256)
_TOKENIZING = Budget("tokenizing the prompt", None, 20, 1024)
_COMPILING = Budget("enforcing the schema", None, 3, 128)


class Preparer:
    def __init__(self, model: ModelCard) -> None:
        self._tokenizer = tokenizer = model.tokenizer
        self._vocabulary_size = size = model.vocabulary_size
        self._grammars = Grammars(tokenizer, size)
        self._held: list[Grammar] = []
        """For each choice of the last request."""
        template = tokenizer.template
        self._format = format_of(template.source if template else "")
        self._tool_format = format_of(template.for_tools.source if template else "")

    def completion(self, body: bytearray, context: int) -> Prepared:
        spend(_READING)
        request = read_request(CompletionRequest, body)
        if request.best_of not in (None, request.n):
            raise unsupported("best_of", "use n")
        if request.echo and request.logprobs is not None:
            raise unsupported("echo", "a prompt has no logprobs, so ask for one or the other")
        if len(request.prompts) * request.n > MAX_CHOICES:
            raise ApiError(f"n times the prompts is over the limit of {MAX_CHOICES}", param="n")
        spend(_TOKENIZING._replace(param="prompt"))
        prompts = []
        for given in request.prompts:
            tokens = self._tokens(given, context, "prompt", add_special=True)
            echo = self._tokenizer.decode(tokens.tolist()) if request.echo else ""
            lead = next(filter(self._tokenizer.visible, map(int, tokens)), None)
            prompts.append(Prompt(tokens, echo, lead))
        prepared = self._prepared(request, prompts, request.logprobs)
        offer = Offer(schema=request.response_format.demanded)
        return self._holding(prepared, ChatFormat(""), offer, None)

    def chat(self, body: bytearray, context: int) -> Prepared:
        spend(_READING)
        request = read_request(ChatRequest, body)
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        offer = _offer(request)
        format = self._tool_format if offer.functions else self._format
        if offer.functions and not isinstance(format, CallFormat):
            raise ApiError(
                "this model's chat template has no tool calls in a format that Lahar knows",
                param="tools",
            )
        spend(_RENDERING)
        text = self._render(request, format, request.tools if offer.functions else [])
        spend(_TOKENIZING._replace(param="messages"))
        # The template writes its own BOS.
        prompt = Prompt(self._tokens(text, context, "messages", add_special=False))
        reasoning = format.reasoning_after(text)
        prepared = replace(
            self._prepared(request, [prompt], request.top_logprobs if request.logprobs else None),
            shown=format.shown(offer, reasoning),
            new_splitter=format.splitter(offer, reasoning),
        )
        return self._holding(prepared, format, offer, reasoning)

    def advance(self, choice: int, token: int) -> Mask:
        grammar = self._held[choice]
        grammar.advance(token)
        return Mask(grammar.allowed, grammar.is_complete)

    def _holding(
        self, prepared: Prepared, format: ChatFormat, offer: Offer, reasoning: Reasoning | None
    ) -> Prepared:
        """With the grammar and the parser that the offer needs."""
        param = "tools" if offer.functions else "response_format"
        spend(_COMPILING._replace(param=param))
        self._held = []
        try:
            if offer.needs_grammar:
                lark = self._grammars.lark(prepared.shown)
                source = lark.source(format.grammar(lark, offer, reasoning))
                grammar = self._grammars.compile(source, param)
                self._held = [grammar.copy() for _ in range(prepared.choices)]
                prepared = replace(prepared, mask=Mask(grammar.allowed, False))
            if offer.functions and isinstance(format, CallFormat):
                prepared = replace(prepared, new_parser=format.parser(offer))
        except ModelError as error:
            raise ApiError(str(error), param=param) from None
        return prepared

    def _prepared(
        self, request: GenerationRequest, prompts: list[Prompt], logprobs: int | None
    ) -> Prepared:
        self._check_ids(list(request.logit_bias), "logit_bias")
        return Prepared(
            prompts,
            request.n,
            _sampling(request, secrets.randbits(64) if request.seed is None else request.seed),
            max_tokens=request.max_completion_tokens or request.max_tokens,
            stop_tokens=frozenset() if request.ignore_eos else self._tokenizer.stop_tokens,
            stop=request.stop,
            logprobs=logprobs,
            stream=request.stream,
            include_usage=request.stream_options.include_usage,
        )

    def _render(self, request: ChatRequest, format: ChatFormat, tools: list[Tool]) -> str:
        if (template := self._tokenizer.template) is None:
            raise ApiError("this model has no chat template; use /v1/completions", param="messages")
        messages = format.history([*map(_for_template, request.messages)])
        described = [tool.model_dump(exclude={"function": {"strict"}}) for tool in tools]
        options = request.model_dump(include={"reasoning_effort"}, exclude_none=True)
        options |= request.chat_template_kwargs.model_dump(exclude_none=True)
        try:
            return template.render(messages, described or None, **options)
        except ModelError as error:
            raise ApiError(str(error), param="messages") from None

    def _tokens(
        self, given: str | list[int], context: int, param: str, *, add_special: bool
    ) -> Array:
        def too_long(size: str) -> ApiError:
            return ApiError(
                f"the prompt has {size}, which leaves no room in the limit of {context:,} tokens "
                "of context; shorten it, or raise the server's --context",
                param=param,
                code="context_length_exceeded",
            )

        if isinstance(given, str):
            if self._tokenizer.is_far_over(given, context):
                raise too_long(f"{len(given):,} characters")
            given = self._tokenizer.encode(given, add_special=add_special)
        if len(given) >= context:
            raise too_long(f"{len(given):,} tokens")
        if not given:
            raise ApiError("the prompt is empty", param=param)
        self._check_ids(given, param)
        return np.array(given, np.int32)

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


def _offer(request: ChatRequest) -> Offer:
    functions, choice = [tool.function for tool in request.tools], request.tool_choice
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("none", "auto"):
        raise ApiError("tool_choice asks for a function that is not in tools", param="tool_choice")
    schema, is_required = request.response_format.demanded, choice != "auto"
    if choice == "none":
        return Offer(schema=schema)
    return Offer(
        [Function(each.name, each.parameters, is_required or each.strict) for each in functions],
        is_required=is_required,
        only_one=isinstance(choice, Tool) or not request.parallel_tool_calls,
        schema=schema,
    )


def _for_template(message: ChatMessage) -> Message:
    """Templates test whether a key is there, and take arguments as an object."""
    fields = message.model_dump(exclude={"tool_calls"}, exclude_none=True)
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": _parsed(call.function)}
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
