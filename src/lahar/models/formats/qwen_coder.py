"""Qwen3-Coder and Qwen3.5: `<function=NAME><parameter=KEY>VALUE</parameter></function>`."""

import json

from lahar.models.formats.elements import ElementFormat, ElementParser
from lahar.models.formats.lark import Lark
from lahar.models.formats.scanner import Reader, Take

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_TAGS = (_PARAMETER, _END_FUNCTION, _CLOSE, _FUNCTION, _OPEN)
"""What may come after a function's name, or after a parameter."""
_CLOSERS = (f"\n{_END_PARAMETER}", _END_PARAMETER)
# Models sometimes forget to close a value.
_VALUE_ENDS = (*_CLOSERS, *(f"\n{tag}" for tag in (_PARAMETER, _END_FUNCTION)))


class QwenCoderParser(ElementParser):
    closer = _CLOSE

    def _find_call(self) -> Reader[None]:
        # Models often leave out the opening <tool_call>.
        tag = yield from self._through((_OPEN, _CLOSE, _FUNCTION), self._say)
        self._doubt(tag)
        if tag != _FUNCTION:
            return
        start = len(self._lead)
        end = yield from self._through((">", "\n"), self._doubt)
        name = self._lead[start:]
        self._doubt(end)
        if end == ">" and name in self._functions and (yield from self._tag_is_next(*_TAGS)):
            yield from self._call(name, self._elements(name), f"\n{_END_FUNCTION}")
        else:
            self._release()

    def _elements(self, name: str) -> Reader[None]:
        comma = ""
        while (yield from self._before(_TAGS, self._say)) == _PARAMETER:
            key = (yield from self._text_before(">")).removeprefix(_PARAMETER)
            self._add(comma)
            self._add_key(key)
            yield from self._skip(">")
            yield from self._skip("\n")
            yield from self._value(self._functions[name][key])
            comma = ", "
        yield from self._skip(_END_FUNCTION, _CLOSE)

    def _json_text(self, take: Take) -> Reader[None]:
        yield from self._through(_CLOSERS[:1], take)

    def _bare_text(self, take: Take) -> Reader[None]:
        """A closing tag counts only if another tag follows."""
        while (end := (yield from self._before(_VALUE_ENDS, take))) in _CLOSERS:
            self._cut(len(end))
            if (yield from self._tag_is_next(*_TAGS)):
                return
            take(end)


class QwenCoder(ElementFormat):
    signs = (_OPEN, _FUNCTION)
    tags = (_OPEN, _CLOSE)
    opener = _OPEN
    start = f"\n{_FUNCTION}"
    call = f"NAME>\nARGUMENTS{_END_FUNCTION}"
    element = f"{_PARAMETER}KEY>\nVALUE\n{_END_PARAMETER}\n"
    end = f"\n{_CLOSE}"
    separator = f"{end}\n{opener}{start}"
    unopened = _FUNCTION
    parser_type = QwenCoderParser

    def _free_value(self, lark: Lark) -> str:
        closer = json.dumps(self.element.split("VALUE")[1])
        return lark.terminal(f"{lark.text(_CLOSERS[0], *_TAGS)} {closer}")
