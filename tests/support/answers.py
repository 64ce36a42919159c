"""The front end's parts, without its processes."""

import copy
import json
from functools import lru_cache

from lahar.server.apis.completions import Answer, prepare_chat
from lahar.server.intake import Supplied
from lahar.server.launch import ModelCard
from lahar.server.preparing import Preparer
from lahar.server.reading import AnswerReader, Delta
from support.servers import HELLO

ROOM = Supplied(10**7, {})

_card_of = lru_cache(maxsize=1)(ModelCard.of)


def total(found):
    """Of what a call parser gave, piece by piece."""
    answer = Answer()
    for text, calls in found:
        answer.add(Delta(text, calls, (), None))
    return answer.total()


class Chat:
    """A prepared chat request, and its place in its grammar."""

    def __init__(self, model, prepare=prepare_chat, **fields):
        self._tokenizer, self._preparer = model.tokenizer, Preparer(_card_of(model))
        self.request = prepare(
            json.loads(json.dumps({"messages": HELLO} | fields)), self._preparer, ROOM
        )
        self.prompt = model.tokenizer.decode(self.request.prompts[0].tokens.tolist())
        self.full_prompt = b"".join(
            map(model.tokenizer.spell, self.request.prompts[0].tokens.tolist())
        ).decode()
        self.parser = self.request.new_parser and self.request.new_parser()
        self.mask = self.request.mask

    def read(self, tokens):
        """The answer, if the model writes these and then ends its turn."""
        reader, answer = (
            AnswerReader(self.request, self.request.prompts[0], self._tokenizer),
            Answer(),
        )
        stop = min(self.request.stop_tokens)
        for token in [*tokens, stop]:
            finish_reason = "stop" if token in self.request.stop_tokens else None
            answer.add(delta := reader.read(token, None, finish_reason))
            if delta.finish_reason:
                break
        return answer.total()

    def allows(self, token):
        return bool(self.mask.allowed[token // 32] >> token % 32 & 1)

    def advance(self, token):
        self.mask = self._preparer.advance(0, token)

    def fork(self):
        other = copy.copy(self)
        other._preparer = copy.copy(self._preparer)
        other._preparer._held = [grammar.copy() for grammar in self._preparer._held]
        return other

    def takes(self, text):
        for token in self._tokenizer.encode(text, add_special=False):
            if not self.allows(token):
                return False
            self.advance(token)
        return True
