"""Prepares a request for one model. All of it can be slow, so it runs in a sandbox."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from lahar.models.chat import ChatTemplate
from lahar.models.formats import CallFormat, ChatFormat, call_format_of, format_of
from lahar.models.formats.offer import Offer
from lahar.models.formats.prompted import Prompted
from lahar.models.formats.reasoning import Reasoning
from lahar.protocol.errors import ModelError
from lahar.protocol.steps import MAX_BIASES
from lahar.protocol.values import Array
from lahar.server.confinement import Budget, spend
from lahar.server.enforcing import enforceable
from lahar.server.errors import ApiError, too_long, unsupported
from lahar.server.grammars import Grammar, Grammars
from lahar.server.launch import ModelCard
from lahar.server.offers import chat_offer, holder_of, text_offer
from lahar.server.prepared import Mask, Prepared, Prompt
from lahar.server.prompts import Rendered, render_prompt
from lahar.server.sampling import sampling_of
from lahar.server.schemas import MAX_CHOICES, ChatRequest, CompletionRequest, GenerationRequest

TOKENIZING = Budget("tokenizing the prompt", None, 20, 1024)
_RENDERING = Budget("the model's chat template", "messages", 5, 256)
_COMPILING = Budget("enforcing the schema", None, 3, 128)


class Preparer:
    def __init__(self, model: ModelCard) -> None:
        self.model = model
        self._tokenizer = tokenizer = model.tokenizer
        if model.task == "generate":
            self._grammars = Grammars(tokenizer, model.vocabulary_size)
        self._held: list[Grammar] = []
        """For each choice of the last request."""
        self._format = format_of(tokenizer.template.source if tokenizer.template else "")

    def completion(self, request: CompletionRequest, context: int) -> Prepared:
        if request.best_of not in (None, request.n):
            raise unsupported("best_of", "use n")
        if request.length == 0 and not request.echo:
            message = "max_tokens must be greater than or equal to 1, or 0 with echo"
            raise ApiError(message, param="max_tokens")
        if len(request.prompts) * request.n > MAX_CHOICES:
            raise ApiError(f"n times the prompts is over the limit of {MAX_CHOICES}", param="n")
        spend(TOKENIZING._replace(param="prompt"))
        is_scored, prompts = request.echo and request.logprobs is not None, []
        for given in request.prompts:
            tokens = self._tokens(given, context, "prompt", add_special=True)
            echo = self._tokenizer.decode(tokens.tolist()) if request.echo else ""
            prompts.append(
                Prompt(tokens, is_scored=True)
                if is_scored
                else Prompt(tokens, echo, self._lead(tokens))
            )
        prepared = self._prepared(request, prompts, request.logprobs, context)
        return self._holding(prepared, request, ChatFormat(""), text_offer(request), None)

    def chat(self, request: ChatRequest, context: int) -> Prepared:
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        format, offer, (text, reasoning, is_begun) = self._rendered(request)
        is_free = isinstance(format, Prompted) and not (offer.holds_text or offer.is_required)
        if is_begun and offer.needs_grammar and not is_free:
            what = "continuing the assistant's message under a schema, a grammar or strict tools"
            raise unsupported("messages", "end with a message of the user's", what=what)
        spend(TOKENIZING._replace(param="messages"))
        # The template writes its own BOS.
        tokens = self._tokens(text, context, "messages", add_special=False)
        prompt = Prompt(tokens, lead=self._lead(tokens) if is_begun else None)
        logprobs = request.top_logprobs if request.logprobs else None
        prepared = replace(
            self._prepared(request, [prompt], logprobs, context),
            shown=format.shown(offer, reasoning),
            new_splitter=format.splitter(offer, reasoning),
        )
        return self._holding(prepared, request, format, offer, reasoning)

    def prompt_of(self, request: ChatRequest) -> str:
        return self._rendered(request)[2].text

    def hold(self, source: str, choices: int, param: str) -> Mask:
        """Starts each choice at the beginning of the grammar."""
        spend(_COMPILING._replace(param=param))
        grammar = self._grammars.compile(source, param)
        self._held = [grammar.copy() for _ in range(choices)]
        return Mask(grammar.allowed, None)

    def advance(self, choice: int, token: int) -> Mask:
        grammar = self._held[choice]
        grammar.advance(token)
        return Mask(grammar.allowed, grammar.finish_reason)

    def check_ids(self, ids: list[int], param: str) -> None:
        size = self.model.vocabulary_size
        if ids and not 0 <= min(ids) <= max(ids) < size:
            raise ApiError(f"{param}: token ids must be from 0 to {size - 1}", param=param)

    @property
    def _template(self) -> ChatTemplate:
        if self._tokenizer.template is None:
            raise ApiError("this model has no chat template; use /v1/completions", param="messages")
        return self._tokenizer.template

    @cached_property
    def _call_format(self) -> CallFormat:
        return call_format_of(self._template)

    def _rendered(self, request: ChatRequest) -> tuple[ChatFormat, Offer, Rendered]:
        spend(_RENDERING)
        format, offers_tools = self._format, request.tools and request.tool_choice != "none"
        has_calls = any(message.tool_calls for message in request.messages)
        if offers_tools or (has_calls and isinstance(self._call_format, Prompted)):
            format = self._call_format
            spend(_RENDERING)
        offer = chat_offer(request, holds_every_call=isinstance(format, Prompted))
        tools = request.tools if offer.functions else []
        return (
            format,
            offer,
            render_prompt(request, self._template, format, tools, self.model.thinks),
        )

    def _holding(
        self,
        prepared: Prepared,
        request: GenerationRequest,
        format: ChatFormat,
        offer: Offer,
        reasoning: Reasoning | None,
    ) -> Prepared:
        """With the grammar and the parsers that the offer needs."""
        param = "tools" if offer.functions else holder_of(request) or ""
        spend(_COMPILING._replace(param=param))
        self._held = []

        def held(offer: Offer) -> Prepared:
            lark = self._grammars.lark(prepared.shown)
            source = lark.source(format.grammar(lark, offer, reasoning))
            return replace(
                prepared, mask=self.hold(source, prepared.choices, param), grammar=source
            )

        try:
            if offer.needs_grammar:
                try:
                    prepared = held(offer)
                except (ApiError, ModelError):
                    if (relaxed := enforceable(offer, format)) == offer:
                        raise
                    prepared = held(offer := relaxed)
            if offer.functions and isinstance(format, CallFormat):
                finder = format.call_finder(offer) if reasoning else None
                prepared = replace(prepared, new_parser=format.parser(offer), new_finder=finder)
        except ModelError as error:
            raise ApiError(str(error), param=param) from None
        return prepared

    def _prepared(
        self, request: GenerationRequest, prompts: list[Prompt], logprobs: int | None, context: int
    ) -> Prepared:
        self.check_ids(request.stop_token_ids, "stop_token_ids")
        if request.length and request.min_tokens > request.length:
            raise ApiError("min_tokens is more than max_tokens", param="min_tokens")
        special = self._tokenizer.special_ids
        named_stops = {special[text]: text for text in request.stop if text in special}
        ends = () if request.ignore_eos else self._tokenizer.stop_tokens
        return Prepared(
            prompts,
            request.n,
            sampling_of(request, self.model.sampling, self._biases(request)),
            max_tokens=request.length,
            min_tokens=request.min_tokens,
            stop_tokens=frozenset([*ends, *request.stop_token_ids, *named_stops]),
            stop=request.stop,
            named_stops=named_stops,
            hidden_in_stops=[t for t in special if any(t in stop for stop in request.stop)],
            logprobs=logprobs,
            prediction=self._prediction(request, context),
            stream=request.stream,
            include_usage=request.stream_options.include_usage,
        )

    def _biases(self, request: GenerationRequest) -> dict[int, float]:
        self.check_ids(list(request.logit_bias), "logit_bias")
        biases = dict(request.logit_bias)
        for text, bias in request.text_bias.items():
            biases |= dict.fromkeys(self._within_the_vocabulary(text), bias)
        if len(biases) > MAX_BIASES:
            message = f"logit_bias names more than the limit of {MAX_BIASES:,} tokens"
            raise ApiError(message, param="logit_bias")
        return biases

    def _prediction(self, request: GenerationRequest, context: int) -> Array | None:
        if not request.prediction:
            return None
        if self._tokenizer.is_far_over(request.prediction.content, context):
            message = f"the prediction is longer than the context of {context:,} tokens"
            raise ApiError(message, param="prediction")
        return np.array(self._within_the_vocabulary(request.prediction.content)[:context], np.int32)

    def _within_the_vocabulary(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text, add_special=False)
        return [id for id in ids if id < self.model.vocabulary_size]

    def _lead(self, tokens: Array) -> int | None:
        return next(filter(self._tokenizer.visible, map(int, tokens)), None)

    def _tokens(
        self, given: str | list[int], context: int, param: str, *, add_special: bool
    ) -> Array:
        if isinstance(given, str):
            if self._tokenizer.is_far_over(given, context):
                raise too_long(f"{len(given):,} characters", context, param)
            given = self._tokenizer.encode(given, add_special=add_special)
        if len(given) >= context:
            raise too_long(f"{len(given):,} tokens", context, param)
        if not given:
            raise ApiError("the prompt is empty", param=param)
        self.check_ids(given, param)
        return np.array(given, np.int32)
