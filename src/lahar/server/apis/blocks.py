"""An answer as a series of blocks, each finished before the next begins, as two APIs need it."""

import io
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from lahar.server.apis.reply import Reply
from lahar.server.choices import Choice
from lahar.server.reading import Delta


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    name: str = ""
    is_cut: bool = False
    written: io.StringIO = field(default_factory=io.StringIO)

    @property
    def text(self) -> str:
        """A call's are its arguments."""
        return self.written.getvalue()


class BlockReply(Reply):
    """For one choice. Each abstract method gives the events of its moment."""

    def __init__(self, is_streamed: bool) -> None:
        self._blocks: list[Block] = []
        self._finish_reason: str | None = None
        self._is_streamed = is_streamed
        self._open: Block | None = None
        self._deferred = ""
        """Text that came within a call."""

    def events(self, choice: Choice, deltas: Sequence[Delta]) -> str:
        return "".join(event for delta in deltas for event in self._add(delta))

    def gather(self, choice: Choice, deltas: Sequence[Delta]) -> None:
        self.events(choice, deltas)

    @abstractmethod
    def _began(self, block: Block) -> str: ...

    @abstractmethod
    def _grew(self, block: Block, text: str) -> str: ...

    @abstractmethod
    def _ended(self, block: Block) -> str: ...

    def _add(self, delta: Delta) -> Iterator[str]:
        yield from self._say("reasoning", delta.reasoning)
        if self._open and self._open.kind == "call":
            self._deferred += delta.text
        else:
            yield from self._say("text", delta.text)
        for piece in delta.calls:
            if piece.name is not None:
                yield from self._say_deferred()
                yield from self._begin(Block(len(self._blocks), "call", piece.name))
            yield from self._write(piece.arguments)
        if delta.finish_reason:
            self._finish_reason = delta.finish_reason
            if self._open:
                self._open.is_cut = delta.finish_reason == "length"
            yield from self._say_deferred()
            yield from self._end()

    def _say_deferred(self) -> Iterator[str]:
        text, self._deferred = self._deferred, ""
        yield from self._say("text", text)

    def _say(self, kind: Literal["reasoning", "text"], text: str) -> Iterator[str]:
        if text and not (self._open and self._open.kind == kind):
            yield from self._begin(Block(len(self._blocks), kind))
        yield from self._write(text)

    def _begin(self, block: Block) -> Iterator[str]:
        yield from self._end()
        self._blocks.append(block)
        self._open = block
        if self._is_streamed:
            yield self._began(block)

    def _write(self, text: str) -> Iterator[str]:
        if text and self._open:
            self._open.written.write(text)
            if self._is_streamed:
                yield self._grew(self._open, text)

    def _end(self) -> Iterator[str]:
        block, self._open = self._open, None
        if block and self._is_streamed:
            yield self._ended(block)
