"""OpenAI's chat completions and completions, whose requests are our own."""

import io
import secrets
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import ClassVar

from lahar.models.formats.calls import CallPiece
from lahar.server.apis.reply import Reply, dump
from lahar.server.bodies import validated
from lahar.server.choices import Choice
from lahar.server.errors import ApiError
from lahar.server.intake import Json, Supplied
from lahar.server.launch import ModelCard
from lahar.server.prepared import Prepared
from lahar.server.preparing import Preparer
from lahar.server.reading import Delta, Score
from lahar.server.request_timings import timings_of
from lahar.server.schemas import ChatRequest, CompletionRequest


def prepare_chat(fields: Json, preparer: Preparer, supplied: Supplied) -> Prepared:
    return preparer.chat(validated(ChatRequest, fields), supplied.context)


def prepare_completion(fields: Json, preparer: Preparer, supplied: Supplied) -> Prepared:
    return preparer.completion(validated(CompletionRequest, fields), supplied.context)


class Answer:
    """What a choice has come to."""

    def __init__(self) -> None:
        self.logprobs: dict[str, list[str]] = defaultdict(list)
        """Each of their lists as pieces of JSON. Encoding them all at once would stall streams."""
        self._text, self._reasoning = io.StringIO(), io.StringIO()
        self._calls: dict[int, tuple[str | None, io.StringIO]] = {}
        self._finish_reason: str | None = None

    def add(self, delta: Delta) -> None:
        self._text.write(delta.text)
        self._reasoning.write(delta.reasoning)
        self._finish_reason = delta.finish_reason
        for piece in delta.calls:
            _, arguments = self._calls.setdefault(piece.number, (piece.name, io.StringIO()))
            arguments.write(piece.arguments)

    def total(self) -> Delta:
        calls = [CallPiece(n, name, text.getvalue()) for n, (name, text) in self._calls.items()]
        text, reasoning = self._text.getvalue(), self._reasoning.getvalue()
        return Delta(text, calls, (), self._finish_reason, reasoning)


class _ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    text_choice: ClassVar[str]
    """A streamed choice that holds only its index and text, as nearly all do."""

    def __init__(self, model: ModelCard, request: Prepared) -> None:
        self._spell = model.tokenizer.spell
        self._request = request
        self._answers = [Answer() for _ in range(request.choices)]
        self._begun: set[int] = set()
        id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": id, "created": int(time.time()), "model": model.name}
        self._chunk_head = {**self._head, "object": self.chunk_object}
        if request.include_usage:
            self._chunk_head["usage"] = None
        self._event_start = f'data: {dump(self._chunk_head)[:-1]},"choices":['

    def gather(self, choice: Choice, deltas: Sequence[Delta]) -> None:
        answer = self._answers[choice.index]
        for delta in deltas:
            answer.add(delta)
        if scores := [score for delta in deltas for score in delta.scores]:
            for key, items in self._logprobs(scores).items():
                if items:
                    comma = "," if answer.logprobs[key] else ""
                    answer.logprobs[key].append(comma + dump(items)[1:-1])

    def whole(self, choices: Sequence[Choice]) -> Iterator[str]:
        head = {**self._head, "object": self.whole_object, "usage": self._usage(choices)}
        yield f'{dump(head | {"timings": timings_of(choices)})[:-1]},"choices":['
        for index, answer in enumerate(self._answers):
            total = answer.total()
            choice = {"index": index, **self._whole(total), "finish_reason": total.finish_reason}
            yield f'{"," if index else ""}{dump(choice)[:-1]},"logprobs":'
            yield from ["null"] if self._request.logprobs is None else self._whole_logprobs(answer)
            yield "}"
        yield "]}"

    def _whole_logprobs(self, answer: Answer) -> Iterator[str]:
        for number, (key, empty) in enumerate(self._logprobs(()).items()):
            yield f'{"," if number else "{"}"{key}":'
            yield from ["null"] if empty is None else ["[", *answer.logprobs[key], "]"]
        yield "}"

    def events(self, choice: Choice, deltas: Sequence[Delta]) -> str:
        """One for each token that adds anything. The first always has one, to mark its time."""
        index, events = choice.index, []
        for delta in deltas:
            is_first = index not in self._begun
            if is_first or delta.finish_reason or delta.calls or delta.scores or delta.reasoning:
                self._begun.add(index)
                choices = self._streamed(index, delta, is_first)
                events += [f"{self._event_start}{dump(each)}]}}\n\n" for each in choices]
                if delta.finish_reason:
                    events[-1] = f'{events[-1][:-3]},"timings":{dump(timings_of([choice]))}}}\n\n'
            elif delta.text:
                text = self.text_choice % (index, dump(delta.text))
                events.append(f"{self._event_start}{text}]}}\n\n")
        return "".join(events)

    def last_events(self, choices: Sequence[Choice]) -> str:
        done = "data: [DONE]\n\n"
        if not self._request.include_usage:
            return done
        chunk = {**self._chunk_head, "choices": [], "usage": self._usage(choices)}
        return f"data: {dump(chunk)}\n\n{done}"

    def error_event(self, error: ApiError) -> str:
        return f"data: {error.to_json()}\n\n"

    def _usage(self, choices: Sequence[Choice]) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = choices[:: self._request.n]
        prompt, completion = sum(c.prompt_tokens for c in firsts), sum(c.tokens for c in choices)
        details = {"reasoning_tokens": sum(c.answer.reasoning_tokens for c in choices)}
        if (prediction := self._request.prediction) is not None:
            accepted = [min(c.predicted_tokens, len(prediction)) for c in choices]
            details["accepted_prediction_tokens"] = sum(accepted)
            details["rejected_prediction_tokens"] = sum(len(prediction) - n for n in accepted)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in firsts)},
            "completion_tokens_details": details,
        }

    def _choice(self, index: int, delta: Delta, content: Json) -> Json:
        logprobs = self._logprobs(delta.scores) if delta.scores else None
        return {
            "index": index,
            **content,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }

    @abstractmethod
    def _whole(self, answer: Delta) -> Json: ...

    @abstractmethod
    def _streamed(self, index: int, delta: Delta, is_first: bool) -> list[Json]: ...

    @abstractmethod
    def _logprobs(self, scores: Sequence[Score]) -> Json: ...

    def _name(self, token: int) -> str:
        """Parts of characters are written as OpenAI does, which keeps them distinct."""
        data = self._spell(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class CompletionReply(_ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    text_choice = '{"index":%d,"text":%s,"logprobs":null,"finish_reason":null}'

    def _whole(self, answer: Delta) -> Json:
        return {"text": answer.text}

    def _streamed(self, index: int, delta: Delta, is_first: bool) -> list[Json]:
        return [self._choice(index, delta, {"text": delta.text})]

    def _logprobs(self, scores: Sequence[Score]) -> Json:
        return {
            "tokens": [self._name(score.token) for score in scores],
            "token_logprobs": [score.logprobs and score.logprobs.chosen for score in scores],
            "top_logprobs": [
                found and {self._name(id): p for id, p in (*found.top, (token, found.chosen))}
                for token, found, _ in scores
            ],
            "text_offset": [score.offset for score in scores],
        }


class ChatReply(_ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    text_choice = '{"index":%d,"delta":{"content":%s},"logprobs":null,"finish_reason":null}'

    def _whole(self, answer: Delta) -> Json:
        message: Json = {"role": "assistant", "content": answer.text, "refusal": None}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.calls:
            calls = [_call(piece) for piece in answer.calls]
            message |= {"content": answer.text or None, "tool_calls": calls}
        return {"message": message}

    def _streamed(self, index: int, delta: Delta, is_first: bool) -> list[Json]:
        """Clients expect the role and the finish in chunks of their own."""
        texts = {"reasoning_content": delta.reasoning, "content": delta.text}
        change: Json = {key: text for key, text in texts.items() if text}
        if delta.calls:
            change["tool_calls"] = [{"index": p.number, **_call(p)} for p in delta.calls]
        nothing, choices = Delta("", (), (), None), []
        if is_first:
            role = {"role": "assistant", "content": ""}
            choices.append(self._choice(index, nothing, {"delta": role}))
        if change or delta.scores:
            choices.append(
                self._choice(index, delta._replace(finish_reason=None), {"delta": change})
            )
        if delta.finish_reason:
            choices.append(self._choice(index, delta._replace(scores=()), {"delta": {}}))
        return choices

    def _logprobs(self, scores: Sequence[Score]) -> Json:
        content = [
            self._scored(token, found.chosen)
            | {"top_logprobs": [self._scored(*other) for other in found.top]}
            for token, found, _ in scores
            if found
        ]
        return {"content": content, "refusal": None}

    def _scored(self, token: int, logprob: float) -> Json:
        data = list(self._spell(token))
        return {"token": self._name(token), "logprob": logprob, "bytes": data}


def _call(piece: CallPiece) -> Json:
    if piece.name is None:
        return {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
