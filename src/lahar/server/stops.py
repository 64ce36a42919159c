"""Stop strings, which may be spread over any number of tokens."""

from collections.abc import Iterable

from lahar.models.formats.scanner import overlap

# Decoding never gives a lone surrogate, so these can stand for tokens that have no text.
_MARKS = range(0xD800, 0xE000)


class StopFilter:
    """Passes on the text before the first stop string to be complete, however the text is cut.

    A stop string may hold `hidden` tokens. Push the mark of each that is drawn, in its place.
    """

    def __init__(self, stops: Iterable[str], hidden: Iterable[str] = ()) -> None:
        self.matched: str | None = None
        self.marks = dict(zip(hidden, map(chr, _MARKS), strict=False))
        self._unmarking = dict.fromkeys(map(ord, self.marks.values()))
        self._stops = {form: stop for stop in stops if stop for form in (stop, self._marked(stop))}
        self._held = ""

    def push(self, text: str, *, may_stop: bool = True) -> str:
        """What is now certain to be part of the answer."""
        if not self._stops:
            return text
        text = self._held + text
        found = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
        if found and may_stop:
            _, at, stop = min(found)
            self.matched, self._held = self._stops[stop], ""
            return text[:at].translate(self._unmarking)
        certain = len(text) - max(overlap(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain].translate(self._unmarking)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held.translate(self._unmarking)

    def unmarked(self, text: str) -> str:
        return text.translate(self._unmarking) if self._unmarking else text

    def _marked(self, stop: str) -> str:
        for token, mark in self.marks.items():
            stop = stop.replace(token, mark)
        return stop
