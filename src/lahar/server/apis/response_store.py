"""The responses that a later request may go on from."""

from collections import OrderedDict
from collections.abc import Iterable

from lahar.server.errors import ApiError

MAX_RESPONSES = 4096
MAX_CHARACTERS = 128 * 2**20


class ResponseStore:
    """Each is its input items and itself, as JSON. The one used longest ago leaves first."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, tuple[str, str]] = OrderedDict()
        self._characters = 0

    def add(self, id: str, items: str, response: str) -> None:
        self._stored[id] = items, response
        self._characters += len(items) + len(response)
        while len(self._stored) > MAX_RESPONSES or self._characters > MAX_CHARACTERS:
            self.remove(next(iter(self._stored)))

    def among(self, ids: Iterable[str]) -> dict[str, tuple[str, str]]:
        """Those that it has. All but the first come without their input items."""
        found = [id for id in dict.fromkeys(ids) if id in self._stored]
        for id in found:
            self._stored.move_to_end(id)
        return {id: ("[]", self._stored[id][1]) for id in found} | {
            id: self._stored[id] for id in found[:1]
        }

    def response(self, id: str) -> str:
        if id not in self._stored:
            raise not_stored(id, None)
        return self._stored[id][1]

    def remove(self, id: str) -> None:
        self.response(id)
        self._characters -= sum(map(len, self._stored.pop(id)))


def not_stored(id: str, param: str | None) -> ApiError:
    return ApiError(
        f"{id[:100]!r} was not found; it had store set to false, or the server has since dropped "
        "it or restarted. Send the whole conversation as input",
        status=404,
        param=param,
        code="previous_response_not_found" if param == "previous_response_id" else None,
    )
