"""Runs a graph's drafter after a step: over the step's tokens, and then once for each guess."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lahar.protocol.graph import Buffer, ExecDomain, OpType
from lahar.protocol.graph.drafter import MAX_DRAFTED, Drafter
from lahar.protocol.steps import NO_TOKEN, PAGE_TOKENS, Run, pages_for
from lahar.protocol.values import Array
from lahar.worker.steps import Section, Segment, StageStep


class _Chain(NamedTuple):
    """One sequence's part in a pass of the drafter."""

    run: Run
    """The sequence's in the step itself."""
    row: int
    """Of the step's last draw that stands, which its guesses follow."""
    position: int
    tokens: Sequence[int]
    hidden: Array
    guesses: int
    """How many are still to be made."""

    def as_run(self) -> Run:
        return Run(
            position=self.position,
            count=len(self.tokens),
            pages=self.run.pages[: pages_for(self.position + len(self.tokens))],
            window_pages=self.run.window_pages,
            sampled=min(1, self.guesses),
            sampling=self.run.sampling,
            is_draft=True,
        )


class DraftLoop:
    def __init__(self, drafter: Drafter, buffers: Mapping[str, Buffer], has_gpu: bool) -> None:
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

    async def run(self, segment: Segment, step: StageStep) -> None:
        """The step's other nodes have finished. It gets a row of guesses for each of its draws."""
        drafts = np.full((step.extents["sampled"], MAX_DRAFTED), NO_TOKEN, np.int32)
        runs, values, wanted = step.runs, step.values, step.wanted
        chains, made, busy_ns = list(self._first_chains(step)), 0, _busy_ns(step)
        step.wanted = frozenset([self._guess, self._next_hidden])
        while chains:
            step.runs = [chain.as_run() for chain in chains]
            step.values = {
                self._tokens: np.concatenate([chain.tokens for chain in chains], dtype=np.int32),
                self.hidden: np.concatenate([chain.hidden for chain in chains]),
            }
            finish = await segment.launch(step)
            await finish()
            chains = [chain for chain in chains if chain.guesses]
            drafts[[chain.row for chain in chains], made] = step.values[self._guess]
            chains, made = list(self._next_chains(chains, step)), made + 1
        step.runs, step.values, step.wanted = runs, values | {self.result: drafts}, wanted
        step.draft_ns = _busy_ns(step) - busy_ns

    def _first_chains(self, step: StageStep) -> Iterator[_Chain]:
        """Each ends with the first draw that differs from the guess that the step was given."""
        first_token = first_row = 0
        for run in step.runs:
            if run.drafting:
                drawn = step.values[self.sampled][first_row:][: run.sampled].clip(0).tolist()
                unsampled, following = run.count - run.sampled, run.drafting.following
                pairs = enumerate(zip(drawn, following[unsampled:], strict=False), 1)
                standing = next((n for n, (token, guess) in pairs if token != guess), run.sampled)
                tokens = [*following[:unsampled], *drawn[:standing]]
                hidden = step.values[self.hidden][first_token:][: len(tokens)]
                guesses = min(run.drafting.guesses, MAX_DRAFTED) if standing else 0
                yield _Chain(run, first_row + standing - 1, run.position, tokens, hidden, guesses)
            first_token, first_row = first_token + run.count, first_row + run.sampled

    def _next_chains(self, chains: Sequence[_Chain], step: StageStep) -> Iterator[_Chain]:
        """One that would need a page that its sequence does not yet have ends there."""
        guesses, states = step.values[self._guess].tolist(), step.values[self._next_hidden]
        for chain, guess, state in zip(chains, guesses, states, strict=True):
            position, left = chain.position + len(chain.tokens), chain.guesses - 1
            if left and guess != NO_TOKEN and position // PAGE_TOKENS < len(chain.run.pages):
                yield _Chain(chain.run, chain.row, position, [guess], state[None], left)


def _busy_ns(step: StageStep) -> int:
    return (step.gpu_ns or 0) + step.host_ns
