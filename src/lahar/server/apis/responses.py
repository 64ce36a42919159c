"""The replies of OpenAI's Responses API."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator, Sequence

from lahar.server.apis.blocks import Block, BlockReply
from lahar.server.apis.reply import joined, named_event
from lahar.server.apis.response_store import ResponseStore
from lahar.server.choices import Choice
from lahar.server.errors import ApiError
from lahar.server.intake import Json
from lahar.server.launch import ModelCard
from lahar.server.prepared import Prepared
from lahar.server.request_timings import timings_of

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseReply(BlockReply):
    def __init__(self, store: ResponseStore, model: ModelCard, request: Prepared) -> None:
        super().__init__(request.stream)
        self._store = store
        self._echoed = dict(request.kept)
        self._input = self._echoed.pop("input", None)
        self._namespaced = {
            f"{namespace}.{name}": {"namespace": namespace, "name": name}
            for namespace, name in json.loads(self._echoed.pop("namespaces"))
        }
        self._key = secrets.token_hex(12)
        self._head = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "store": self._input is not None,
        }
        self._numbers = itertools.count()

    def first_events(self) -> str:
        response = self._response("in_progress")
        return "".join(
            self._event(kind, {}, response=response) for kind in ("created", "in_progress")
        )

    def last_events(self, choices: Sequence[Choice]) -> str:
        return self._event(self._status, {}, response=self._finished(choices[0]))

    def error_event(self, error: ApiError) -> str:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response = self._response("failed", error={"code": code, "message": str(error)})
        return self._event("failed", {}, response=response)

    def whole(self, choices: Sequence[Choice]) -> Iterator[str]:
        yield self._finished(choices[0])

    @property
    def _status(self) -> str:
        return "incomplete" if self._finish_reason == "length" else "completed"

    def _finished(self, choice: Choice) -> str:
        """It is stored before the client hears of it."""
        usage = {
            "input_tokens": choice.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": choice.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": choice.tokens,
            "output_tokens_details": {"reasoning_tokens": choice.answer.reasoning_tokens},
            "total_tokens": choice.prompt_tokens + choice.tokens,
        }
        details = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        response = self._response(
            self._status, usage=usage, incomplete_details=details, timings=timings_of([choice])
        )
        if self._input is not None:
            self._store.add(f"resp_{self._key}", self._input, response)
        return response

    def _response(self, status: str, **fields: object) -> str:
        output = [self._item(block, is_done=True) for block in self._blocks]
        state = {"status": status, "output": output, "error": None, "incomplete_details": None}
        return joined(self._head | state | {"usage": None} | fields, **self._echoed)

    def _began(self, block: Block) -> str:
        item = {"output_index": block.index, "item": self._item(block, is_done=False)}
        events = self._event("output_item.added", item)
        if block.kind != "call":
            events += self._event("content_part.added", self._place(block) | {"part": _part(block)})
        return events

    def _grew(self, block: Block, text: str) -> str:
        return self._text_event(block, "delta", {"delta": text})

    def _ended(self, block: Block) -> str:
        if block.kind == "call":
            events = self._text_event(
                block, "done", self._name_of(block) | {"arguments": block.text}
            )
        else:
            events = self._text_event(block, "done", {"text": block.text})
            events += self._event("content_part.done", self._place(block) | {"part": _part(block)})
        item = {"output_index": block.index, "item": self._item(block, is_done=True)}
        return events + self._event("output_item.done", item)

    def _item(self, block: Block, *, is_done: bool) -> Json:
        status = "in_progress" if not is_done else "incomplete" if block.is_cut else "completed"
        item = {"id": self._id_of(block), "status": status}
        if block.kind == "call":
            call = {"call_id": f"call_{self._key}{block.index}", **self._name_of(block)}
            return item | {"type": "function_call", **call, "arguments": block.text}
        content = [_part(block)] if is_done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _name_of(self, call: Block) -> Json:
        return self._namespaced.get(call.name, {"name": call.name})

    def _id_of(self, block: Block) -> str:
        """It names its response, so that a reference to it can be found in the store."""
        return f"{_PREFIXES[block.kind]}_{self._key}_{block.index}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._id_of(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _text_event(self, block: Block, moment: str, fields: Json) -> str:
        fields |= self._place(block) | ({"logprobs": []} if block.kind == "text" else {})
        return self._event(f"{_EVENTS[block.kind]}.{moment}", fields)

    def _event(self, kind: str, fields: Json, **encoded: str) -> str:
        numbered = {"sequence_number": next(self._numbers), **fields}
        return named_event(f"response.{kind}", numbered, **encoded)


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
