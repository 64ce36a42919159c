"""Stop strings, which may be spread over any number of tokens."""

from collections.abc import Iterable

from lahar.models.formats.scanner import overlap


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
