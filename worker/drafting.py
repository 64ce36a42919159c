"""Runs a graph's drafter after a step: over the step's tokens, and then once for each guess."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import trio

from lahar.protocol.graph import Buffer, ExecDomain, OpType
from lahar.protocol.graph.drafter import MAX_DRAFTED, Drafter
from lahar.protocol.steps import NO_TOKEN, PAGE_TOKENS, Limits, Run, guess_index, pages_for
from lahar.protocol.values import Array
from lahar.worker.steps import Carried, Finish, Section, Segment, StageStep, already_finished


class _Chain(NamedTuple):
    """One sequence's part in a pass of the drafter."""

    run: Run
    """The sequence's in the step itself."""
    row: int
    """Of the step's last draw that stands, which its guesses follow."""
    position: int
    length: int
    guesses: int
    """How many are still to be made."""

    def following(self) -> "_Chain | None":
        """One that would need a page that its sequence does not yet have ends there."""
        position = self.position + self.length
        if self.guesses > 1 and position // PAGE_TOKENS < len(self.run.pages):
            return _Chain(self.run, self.row, position, 1, self.guesses - 1)
        return None

    def as_run(self) -> Run:
        return Run(
            position=self.position,
            count=self.length,
            pages=self.run.pages[: pages_for(self.position + self.length)],
            window_pages=self.run.window_pages,
            sampled=min(1, self.guesses),
            sampling=self.run.sampling,
            is_draft=True,
        )


class DraftLoop:
    def __init__(
        self, drafter: Drafter, buffers: Mapping[str, Buffer], limits: Limits, has_gpu: bool
    ) -> None:
        self.sampled, self.hidden = drafter.start.inputs
        self.result = drafter.end.outputs[0]
        self._tokens = drafter.start.outputs[0]
        logits, self._next_hidden = drafter.end.inputs
        self._guess = f"{self.result}.guess"
        self.exported = self.sampled, self.hidden, self._guess, self._next_hidden
        """What it takes from the model and from the drafter."""
        self.buffers = {
            **buffers,
            self._guess: buffers[self.sampled].model_copy(update={"name": self._guess}),
        }
        draw = {"op": OpType.SAMPLE, "inputs": (logits,), "outputs": (self._guess,)}
        on_host = not has_gpu or drafter.end.domain is ExecDomain.CPU_HOST
        nodes = [*drafter.body, drafter.end.model_copy(update=draw)]
        self.section = Section(nodes, on_host, frozenset())
        self.all_launched = trio.Event()
        """Of the latest step's passes. Only then may another step follow them."""
        self.all_launched.set()
        self._limits = limits
        self._by_name: dict[int, int] = {}
        """Recent guesses, which a step may have been given before they were made."""

    def after(self, finish: Finish, segment: Segment, step: StageStep) -> Finish:
        """Extends a launched step, so that it gets a row of guesses for each of its draws."""
        self.all_launched = trio.Event()
        return partial(self._finish, finish, segment, step)

    async def _finish(
        self,
        finish: Finish,
        segment: Segment,
        step: StageStep,
        pass_on: Callable[[], None] | None = None,
    ) -> None:
        await finish(step.on_drawn)
        drafts = np.full((step.extents["sampled"], MAX_DRAFTED), NO_TOKEN, np.int32)
        runs, values, wanted, busy_ns = step.runs, step.values, step.wanted, _busy_ns(step)
        step.wanted = frozenset([self._guess, self._next_hidden])
        if firsts := list(self._first_chains(step)):
            chains, tokens, hidden = zip(*firsts, strict=True)
            step.values = {
                self._tokens: np.concatenate(tokens, dtype=np.int32),
                self.hidden: np.concatenate(hidden),
            }
            for made, (rows, results) in enumerate(await self._passes(segment, step, chains)):
                drafts[rows, made] = results[self._guess]
                names = (~index for index in self._indices(step, rows, 1 + made))
                self._by_name.update(zip(names, results[self._guess].tolist(), strict=True))
        else:
            self._let_steps_follow(step)
        step.runs, step.values, step.wanted = runs, values | {self.result: drafts}, wanted
        step.carried, step.feeds, step.draft_ns = {}, (), _busy_ns(step) - busy_ns
        if pass_on:
            pass_on()

    async def _passes(
        self, segment: Segment, step: StageStep, chains: Sequence[_Chain]
    ) -> list[tuple[list[int], Mapping[str, Array]]]:
        """For each pass, the rows that it guesses for and its results.

        A pass is launched before the one that feeds it has finished, so that a GPU never idles.
        """
        passes: list[tuple[list[int], Mapping[str, Array]]] = []
        finish: Finish = already_finished
        while chains:
            step.runs = [chain.as_run() for chain in chains]
            guessing = [chain for chain in chains if chain.guesses]
            rows = [chain.row for chain in guessing]
            step.feeds = self._indices(step, rows, 1 + len(passes))
            finish_earlier, finish = finish, await segment.launch(step)
            passes.append((rows, step.values))
            following = {n: it for n, chain in enumerate(guessing) if (it := chain.following())}
            if not (chains := [*following.values()]):
                self._let_steps_follow(step)
            await finish_earlier()
            self._feed_back(step, [*following])
        await finish()
        return passes

    def _let_steps_follow(self, step: StageStep) -> None:
        step.submitted_ns = time.perf_counter_ns()
        self.all_launched.set()

    def _indices(self, step: StageStep, rows: Sequence[int], depth: int) -> list[int]:
        return [guess_index(step.number, row, depth, self._limits) for row in rows]

    def _feed_back(self, step: StageStep, rows: list[int]) -> None:
        """Makes those rows of a pass's results the inputs of the next."""
        sources = {self._tokens: self._guess, self.hidden: self._next_hidden}
        if self.section.on_host:
            step.values = {name: step.values[source][rows] for name, source in sources.items()}
            step.values[self._tokens] = step.values[self._tokens].clip(0)
        else:
            step.values = {name: step.values[name][: len(rows)] for name in sources}
            step.carried = {name: Carried(source, rows) for name, source in sources.items()}

    def _first_chains(self, step: StageStep) -> Iterator[tuple[_Chain, list[int], Array]]:
        """Each ends with the first draw that differs from the guess that the step was given.

        It comes with its tokens, and their hidden states.
        """
        first_token = first_row = 0
        for run in step.runs:
            if run.drafting:
                drawn = step.values[self.sampled][first_row:][: run.sampled].clip(0).tolist()
                unsampled = run.count - run.sampled
                following = [self._by_name.get(token, token) for token in run.drafting.following]
                pairs = enumerate(zip(drawn, following[unsampled:], strict=False), 1)
                standing = next((n for n, (token, guess) in pairs if token != guess), run.sampled)
                tokens = [*following[:unsampled], *drawn[:standing]]
                guesses = min(run.drafting.guesses, MAX_DRAFTED) if standing else 0
                chain = _Chain(run, first_row + standing - 1, run.position, len(tokens), guesses)
                yield chain, tokens, step.values[self.hidden][first_token:][: len(tokens)]
            first_token, first_row = first_token + run.count, first_row + run.sampled


def _busy_ns(step: StageStep) -> int:
    return (step.gpu_ns or 0) + step.host_ns
