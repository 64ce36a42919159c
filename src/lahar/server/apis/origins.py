"""Lets the errors of a translated request name the places that its sender wrote."""

import re
from collections.abc import Mapping
from typing import Any

from lahar.server.bodies import validated
from lahar.server.errors import ApiError
from lahar.server.intake import Json
from lahar.server.schemas import ChatRequest

_PLACE = re.compile(r"(?:^|(?<=; ))(?:messages|tools)\.[^ :]+(?=: )")


class Translated(dict[str, Any]):
    """Part of a chat request, made from what was at `origin`.

    `names` has what its fields were called there, or "" for one that was `origin` itself.
    """

    def __init__(self, origin: str, fields: Mapping[Any, Any], /, **names: str) -> None:
        super().__init__(fields)
        self.origin, self.names = origin, names


def chat_request(fields: Json) -> ChatRequest:
    try:
        return validated(ChatRequest, fields)
    except ApiError as error:
        error.args = (_PLACE.sub(lambda found: _origin_of(found[0], fields), str(error)),)
        raise


def _origin_of(place: str, part: Any) -> str:
    path: list[str] = []
    for key in place.split("."):
        path.append(part.names.get(key, key) if isinstance(part, Translated) else key)
        if isinstance(part, list):
            part = {str(at): each for at, each in enumerate(part)}
        part = part.get(key) if isinstance(part, dict) else None
        if isinstance(part, Translated):
            path = [part.origin]
    return ".".join(filter(None, path))
