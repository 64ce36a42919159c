"""Stop strings, which may be spread over any number of tokens."""

from collections.abc import Iterable


class StopFilter:
    """Passes on the text before the first stop string to be complete, however the text is cut."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.has_stopped = False
        self._stops = [stop for stop in stops if stop]
        self._held = ""

    def push(self, text: str) -> str:
        """What is now certain to be part of the answer."""
        if not self._stops:
            return text
        text = self._held + text
        if found := [(at + len(s), at) for s in self._stops if (at := text.find(s)) >= 0]:
            self.has_stopped, self._held = True, ""
            return text[: min(found)[1]]
        certain = len(text) - max(overlap(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def overlap(text: str, marker: str) -> int:
    """The length of the longest end of `text` that begins `marker` without completing it."""
    at = max(0, len(text) - len(marker) + 1)
    while (at := text.find(marker[0], at)) >= 0:
        if marker.startswith(text[at:]):
            return len(text) - at
        at += 1
    return 0
