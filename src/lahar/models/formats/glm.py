"""GLM: `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`."""

from lahar.models.formats.elements import ElementFormat, ElementParser
from lahar.models.formats.lark import Lark
from lahar.models.formats.scanner import Reader, Take

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_KEY, _END_KEY = "<arg_key>", "</arg_key>"
_VALUE, _END_VALUE = "<arg_value>", "</arg_value>"


class GlmParser(ElementParser):
    closer = _CLOSE

    def _find_call(self) -> Reader[None]:
        if (name := (yield from self._name_after(_OPEN))) is None:
            return
        if name in self._functions and (yield from self._peek(_KEY, _CLOSE)):
            yield from self._call(name, self._elements(name), _END_VALUE + _CLOSE)
        else:
            self._release()

    def _elements(self, name: str) -> Reader[None]:
        comma = ""
        while (yield from self._through((_KEY, _CLOSE), _drop)) == _KEY:
            key = (yield from self._text_before(_END_KEY, _VALUE, _CLOSE)).strip()
            if (yield from self._through((_VALUE, _CLOSE), _drop)) == _CLOSE:
                return
            self._add(comma)
            self._add_key(key)
            yield from self._value(self._functions[name][key])
            comma = ", "

    def _json_text(self, take: Take) -> Reader[None]:
        while (yield from self._through((_END_VALUE, '"'), take)) == '"':
            take('"')
            yield from self._rest_of_json_string(take)

    def _bare_text(self, take: Take) -> Reader[None]:
        """A closing tag counts only if another tag follows."""
        while True:
            yield from self._through((_END_VALUE,), take)
            # The second is `unwritten`.
            if (yield from self._tag_is_next(_KEY, _END_VALUE + _CLOSE, _CLOSE)):
                return
            take(_END_VALUE)


class Glm(ElementFormat):
    signs = (_OPEN, _KEY, _VALUE)
    tags = (_OPEN, _CLOSE, _KEY, _END_KEY, _VALUE, _END_VALUE)
    opener = _OPEN
    end = _CLOSE
    parser_type = GlmParser

    def __init__(self, template: str) -> None:
        super().__init__(template)
        # Before 4.7, each tag begins a line.
        self._gap = gap = "\n" if f"{_END_KEY}\n" in template else ""
        self.call = f"NAME{gap}ARGUMENTS"
        self.element = f"{_KEY}KEY{_END_KEY}{gap}{_VALUE}VALUE{_END_VALUE}{gap}"
        self.separator = f"{_CLOSE}{gap}{_OPEN}"

    def _free_value(self, lark: Lark) -> str:
        return f"{lark.through(_END_VALUE)} {lark.literal(self._gap)}"


def _drop(text: str) -> None:
    """What stands between elements is no part of the answer."""
