"""Generates and prints the answers of `lahar chat`. Only the answers go to stdout."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import trio
from rich.console import Console

from lahar.cli.conversation import Conversation, NextTurn
from lahar.cli.terminal import Terminal
from lahar.protocol.client.asynchronous import AsyncGeneration, AsyncProgram
from lahar.protocol.errors import LaharError
from lahar.scheduler.reports.units import counted, figure


@dataclass
class _Answer:
    tokens: list[int] = field(default_factory=list)
    arrivals_s: list[float] = field(default_factory=list)
    text: str = ""
    reasoning: str = ""


@dataclass
class Turns:
    program: AsyncProgram
    conversation: Conversation
    terminal: Terminal
    settings: Mapping[str, Any]
    """Arguments of `generate`."""
    as_json: bool
    _aside: Console = field(default_factory=lambda: Console(stderr=True))

    async def take_all(self, context: int | None, max_tokens: int | None) -> None:
        while (line := await self.terminal.next_line()) is not None:
            room, forgotten = context or self.program.context, self.conversation.forgotten
            try:
                turn = await trio.to_thread.run_sync(self.conversation.ask, line, room)
            except LaharError as error:
                if not self.terminal.is_interactive:
                    raise
                self._dim(f"{error}\n")
                continue
            if lost := self.conversation.forgotten - forgotten:
                self._dim(f"The context is full: forgetting the oldest {counted(lost, 'turn')}.\n")
            await self._take(turn, min(max_tokens or room, room - len(turn.prompt)))

    async def _take(self, turn: NextTurn, max_tokens: int) -> None:
        answer = _Answer()
        generation = self.program.generate(turn.prompt, max_tokens=max_tokens, **self.settings)
        with generation, self.terminal.answering():
            async for token in generation:
                self._add(answer, token, turn, is_last=generation.finish_reason is not None)
        self.conversation.answered(answer.text, answer.reasoning)
        if self.as_json:
            print(json.dumps(self._described(answer, turn, generation)), flush=True)
            return
        print(flush=True)
        if self.terminal.is_interactive and len(times := answer.arrivals_s) > 1:
            rate = figure((len(times) - 1) / max(times[-1] - times[0], 1e-6))
            cached = f"{generation.cached_tokens:,} of {len(turn.prompt):,} prompt tokens cached"
            self._dim(f"{counted(len(times), 'token')} at {rate} a second; {cached}\n")

    def _add(self, answer: _Answer, token: int, turn: NextTurn, *, is_last: bool) -> None:
        answer.tokens.append(token)
        answer.arrivals_s.append(time.perf_counter())
        text = "" if token in self.settings["stop_tokens"] else turn.decoder.push(token)
        reasoning, text = "", text + (turn.decoder.flush() if is_last else "")
        if turn.splitter:
            reasoning, text = turn.splitter.push(text, is_last=is_last)
        if not self.as_json:
            ends_reasoning = text and not answer.text and (answer.reasoning or reasoning)
            self._dim(reasoning + ("\n\n" if ends_reasoning else ""))
            print(text, end="", flush=True)
        answer.reasoning += reasoning
        answer.text += text

    def _described(
        self, answer: _Answer, turn: NextTurn, generation: AsyncGeneration
    ) -> dict[str, Any]:
        return {
            "prompt_tokens": turn.prompt,
            "cached_tokens": generation.cached_tokens,
            "tokens": answer.tokens,
            "text": answer.text,
            "reasoning": answer.reasoning,
            "finish_reason": generation.finish_reason,
            "seed": self.settings["sampling"].seed,
        }

    def _dim(self, text: str) -> None:
        if text:
            self._aside.out(text, style="dim", end="", highlight=False)
