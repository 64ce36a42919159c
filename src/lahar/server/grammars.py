"""Holds an answer to a JSON schema, or to tool calls, with llguidance."""

import json
import re
from collections.abc import Sequence
from itertools import compress
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from lahar.models import Tokenizer
from lahar.protocol.values import Array
from lahar.server import xml_call_parser
from lahar.server.call_formats import MARKERS, XML, CallFormat
from lahar.server.errors import ApiError
from lahar.server.reasoning import TAGS, Reasoning
from lahar.server.schemas import Function, Schema
from lahar.server.xml_parameters import Parameter, ToolSignature, check_enforceable

# Given free whitespace, a model can write it until the tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MARKER = re.compile(f"({'|'.join(map(re.escape, (*MARKERS, *TAGS)))})")
# An object with n optional properties takes about 4n.
_MAX_ITEMS_IN_ROW = 20_000
_ANY = "(?s:.*)"
_ANY_XML_KEY, _XML_VALUE_END = r'"<parameter=" /[^<>\n]+/ ">\n"', r'"\n</parameter>\n"'


class Grammar:
    """One answer's place in a grammar."""

    def __init__(self, matcher: LLMatcher, param: str) -> None:
        self._matcher = matcher
        self._param = param
        self.allowed = self._next_mask()
        """A bit for each token that may come next."""

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._param)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.allowed = self._next_mask()

    def _next_mask(self) -> Array:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().split("\n   1 |")[0].split())[:300]
            raise ApiError(f"{self._param} cannot be enforced: {reason}", param=self._param)
        return mask


class Grammars:
    """Compiles grammars for one vocabulary, which takes up to a second to index."""

    def __init__(self, tokenizer: Tokenizer, vocabulary_size: int) -> None:
        self._tokenizer = tokenizer
        self._special = {t: id for t, id in tokenizer.special_ids.items() if id < vocabulary_size}
        self._spellings = [tokenizer.spell(id) for id in range(vocabulary_size)]
        stops = sorted(id for id in tokenizer.stop_tokens if id < vocabulary_size)
        self._index: LLTokenizer | None = None
        if stops:
            vocabulary = _Vocabulary(
                tokens=self._spellings,
                special_token_ids=sorted({*self._special.values(), *stops}),
                eos_token_id=stops[0],
                bos_token_id=None,
                encode=self._encode,
            )
            self._index = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=stops)

    def for_json(self, schema: Schema, reasoning: Reasoning | None = None) -> Grammar:
        return self._compile([f"answer: {_json(schema)}"], reasoning, "response_format")

    def for_calls(
        self,
        format: CallFormat,
        functions: Sequence[Function],
        reasoning: Reasoning | None,
        *,
        only_one: bool,
        is_required: bool,
        otherwise: Schema | None,
    ) -> Grammar:
        """Unless a call is required, the answer may be text, or JSON that fits `otherwise`."""
        opener = self._literal(format.opener)
        calls = f"{opener}? calls" if format.may_be_bare else f"{opener} calls"
        # Text must not swallow the reasoning, in which a call's opener means nothing.
        no_reasoning = rf" & ~/\s*{_pattern(reasoning.opener)}{_ANY}/" if reasoning else ""
        text = f"TEXT: /{_ANY}/{no_reasoning}"
        if is_required:
            rules = ["answer: calls" if format.may_be_bare else f"answer: {calls}"]
        elif otherwise is not None:
            rules = [f"answer: {calls} | {_json(otherwise)}"]
        elif format.may_be_bare:
            rules = [f"answer: {calls} | TEXT", rf"TEXT: /\s*[^\s{{]{_ANY}/{no_reasoning}"]
        elif format.opener in self._special:
            rules = [f"answer: TEXT? ({calls})?", text]
        else:
            rules = ["answer: TEXT | opened calls", f"opened[lazy]: TEXT {opener}", text]
        if format.unopened and not is_required and otherwise is None:
            rules[0] += " | unopened listed"
            rules.append(f"unopened[lazy]: TEXT {self._literal(format.unopened)}")
        more = f"({self._literal(format.separator)} call)*" if format.separator else ""
        start, end = self._literal(format.start), self._literal(format.end)
        rules += [f"calls: {start} listed", f"listed: call {'' if only_one else more} {end}"]
        is_held = [is_required or function.strict for function in functions]
        if format is XML:
            check_enforceable(compress(functions, is_held))
            tags = "|".join([r"\n<\/parameter>", *map(_pattern, xml_call_parser.TAGS)])
            rules.append(rf"VALUE: (/{_ANY}/ & ~/{_ANY}({tags}){_ANY}/) {_XML_VALUE_END}")
        options = map(self._call, [format] * len(functions), functions, is_held)
        return self._compile([*rules, f"call: {' | '.join(options)}"], reasoning, "tools")

    def _call(self, format: CallFormat, function: Function, is_held: bool) -> str:
        before, after = format.call.split("ARGUMENTS")
        if format is not XML:
            arguments = _json({**(function.parameters if is_held else {}), "type": "object"})
        elif is_held:
            arguments = _xml_arguments(ToolSignature(function.parameters, is_held=True))
        else:
            arguments = f"({_ANY_XML_KEY} VALUE)*"
        before = before.replace("NAME", function.name)
        return f"{self._literal(before)} {arguments} {self._literal(after)}"

    def _literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._special[part]}]>" if part in self._special else json.dumps(part)
            for part in _MARKER.split(text)
            if part
        )

    def _start(self, reasoning: Reasoning | None) -> list[str]:
        """The rules for what comes before the answer."""
        if reasoning is None:
            return ["start: answer"]
        start = "thought GAP?"
        if not reasoning.is_open:
            start = f"({self._literal(reasoning.opener)} {start})?"
        rules = [f"start: {start} answer", r"GAP: /[ \n]{1,4}/"]
        closer, spelt = self._literal(reasoning.closer), _pattern(reasoning.closer)
        if reasoning.closer not in self._special:
            return [*rules, f"thought[lazy]: /{_ANY}{spelt}/"]
        # Spelt out, the closer would end the reasoning for the parser but not for the grammar.
        return [
            *rules,
            f"thought: THOUGHT? {closer}",
            f"THOUGHT: /{_ANY}/ & ~/{_ANY}{spelt}{_ANY}/",
        ]

    def _compile(self, answer: list[str], reasoning: Reasoning | None, param: str) -> Grammar:
        if self._index is None:
            raise ApiError(f"{param} needs a model that has an end token", param=param)
        rules = [*self._start(reasoning), *answer]
        limits = LLParserLimits(verbose_errors=False, max_items_in_row=_MAX_ITEMS_IN_ROW)
        return Grammar(LLMatcher(self._index, "\n".join(rules), log_level=0, limits=limits), param)

    def _encode(self, text: str) -> list[int]:
        """The tokens of a text in mid-answer: no space is added, and nothing in it is special."""
        ids = self._tokenizer.encode(f"\x02{text}", add_special=False)
        while ids and b"\x02" not in self._tokenizer.spell(ids.pop(0)):
            pass
        is_exact = b"".join(map(self._tokenizer.visible, ids)) == text.encode()
        return ids if is_exact or self._index is None else self._index.greedy_tokenize(text)


class _Vocabulary(SimpleNamespace):
    def __call__(self, text: str) -> list[int]:
        # llguidance passes bytes unless they are refused.
        return list(self.encode(text + ""))


def _pattern(text: str) -> str:
    return re.escape(text).replace("/", r"\/")


def _json(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT})}"


def _xml_arguments(signature: ToolSignature) -> str:
    """An element for each property, in the schema's order. Without any, it takes other keys."""

    def value(parameter: Parameter) -> str:
        if parameter.is_json:
            return f"{_json(signature.alone(parameter))} {_XML_VALUE_END}"
        if parameter.words:
            return f"({' | '.join(map(json.dumps, parameter.words))}) {_XML_VALUE_END}"
        return "VALUE"

    if not signature.named and signature.other.schema is not False:
        return f"({_ANY_XML_KEY} {value(signature.other)})*"
    elements, required = [], set(map(str, signature.root.get("required", ())))
    for name, parameter in signature.named.items():
        opener = json.dumps(f"<parameter={name}>\n")
        elements.append(f"({opener} {value(parameter)}){'' if name in required else '?'}")
    return " ".join(elements)
