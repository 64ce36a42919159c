"""Decides which tokens go into each step. It touches no socket and no clock.

Steps run ahead of their results: a step may name a token that an earlier one has yet to sample,
or guess it. Only committed tokens count, so whatever is in flight can be thrown away.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from lahar.protocol.messages import FinishReason
from lahar.protocol.status import ServingStatus
from lahar.protocol.steps import (
    MAX_SHORT_RUN,
    NO_TOKEN,
    PAGE_TOKENS,
    Drafting,
    Limits,
    Run,
    Steering,
    feed_index,
)
from lahar.scheduler.serving.sequences import Awaited, Draft, TokenSequence
from lahar.scheduler.serving.state import managers_for
from lahar.scheduler.serving.state.manager import RunTables

# A chat template rewrites the last few tokens of a prompt when the next turn comes.
_REWRITTEN_TOKENS = 8
# Checkpoints before a prompt's last, in pages: an edit near the end is likelier than one far back.
_SPARSE_CHECKPOINTS = (2, 8, 32, 128, 512)
_WAITING_COMPARED = 8


class Row(NamedTuple):
    """An output row of a step."""

    sequence: TokenSequence
    position: int
    is_guess: bool = False
    """Whether the token at its position was."""


@dataclass
class StepPlan:
    number: int
    runs: list[Run] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    prefilled: list[TokenSequence] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    extra_rows: int = 0
    """Beyond the one that each running sequence is sure of."""


class Commit(NamedTuple):
    sequence: TokenSequence
    row: int
    token: int
    """`NO_TOKEN` ends the sequence as a failure."""
    finish: FinishReason | None


class Batcher:
    """`lanes` is how many steps can make progress at once. Decodes are spread over that many."""

    def __init__(self, limits: Limits, lanes: int, preemptions: int = 0) -> None:
        self.managers = managers_for(limits)
        self._limits = limits
        self._lanes = lanes
        self._waiting: deque[TokenSequence] = deque()
        self._running: list[TokenSequence] = []
        self._next: TokenSequence | None = None
        """It waits for room, and meanwhile keeps its cached prefix from being evicted."""
        self._in_flight: dict[int, list[Row]] = {}
        self._preemptions = preemptions

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def status(self) -> ServingStatus:
        limits = self._limits
        used = [manager.pool.size - manager.pool.free for manager in self.managers]
        return ServingStatus(
            running=len(self._running),
            waiting=len(self._waiting),
            kv_tokens=limits.kv_pages * PAGE_TOKENS,
            kv_tokens_used=used[0] * PAGE_TOKENS if limits.kv_pages else 0,
            preemptions=self._preemptions,
            recurrent_slots=limits.recurrent_slots,
            recurrent_slots_used=used[-1] if limits.recurrent_slots else 0,
        )

    def add(self, sequence: TokenSequence) -> None:
        self._waiting.append(sequence)

    @property
    def running(self) -> Sequence[TokenSequence]:
        return self._running

    def cancel(self, sequence: TokenSequence) -> None:
        sequence.unscored = 0
        if sequence in self._running:
            self._evict(sequence)
        else:
            self._unpin()
            self._waiting.remove(sequence)

    def preempt(self, sequence: TokenSequence) -> None:
        """It gives up its state, and is the next to be admitted."""
        self._preemptions += 1
        sequence.preemptions += 1
        self._waiting.appendleft(sequence)
        self._evict(sequence)

    def forget_prefixes(self) -> None:
        for manager in self.managers:
            manager.pool.forget_all()

    def plan_step(self, number: int) -> StepPlan | None:
        """What that step should carry, if there is anything to do now."""
        # Otherwise a sequence that waits for its window to be checked would miss the steps queued
        # meanwhile, and the sequences would drift apart into small steps.
        if len(self._in_flight) >= self._lanes and any(s.awaits_verdict for s in self._running):
            return None
        plan = StepPlan(number)
        for sequence in self._in_turn(plan):
            (self._add_decode if sequence.is_decoding else self._add_prefill)(plan, sequence)
            if not self._room(plan):
                break
        if not plan.runs:
            return None
        # Only now, since what this frees or caches is not for the runs of this same step.
        for sequence in plan.prefilled:
            self._commit_state(sequence)
        self._in_flight[number] = plan.rows
        return plan

    def finish(self, step: int, tokens: Sequence[int]) -> list[Commit]:
        """Takes the tokens that the oldest step in flight sampled."""
        commits: list[Commit] = []
        for index, (sequence, position, _) in enumerate(self._in_flight.pop(step)):
            is_awaited = sequence.awaited and sequence.awaited[0] == (step, index)
            if not (is_awaited or (sequence.unscored and position == sequence.scored)):
                continue
            finish = None
            if (token := tokens[index]) == NO_TOKEN:
                self.cancel(sequence)
            elif is_awaited:
                finish = self._accept(sequence, token)
            else:
                sequence.unscored -= 1
            commits.append(Commit(sequence, index, token, finish))
        for sequence in dict.fromkeys(each.sequence for each in commits):
            if sequence.is_decoding:
                self._commit_state(sequence)
                sequence.redraft()
        return commits

    def _accept(self, sequence: TokenSequence, token: int) -> FinishReason | None:
        """A guess stands only if it is the token that was drawn at its position."""
        sequence.awaited.popleft()
        finish = sequence.commit(token)
        if sequence.ahead and 0 <= sequence.ahead.popleft() != token:
            sequence.take_back(len(sequence.tokens) - 1)
            for manager in self.managers:
                manager.rollback(sequence)
        if finish:
            self._commit_state(sequence)
            self._evict(sequence)
        return finish

    def _in_turn(self, plan: StepPlan) -> Iterator[TokenSequence]:
        """Decodes, then prefills, then new sequences. Those are admitted only if there is room."""
        ready, has_room = self._reserve_for_running()
        prefilling = [sequence for sequence in ready if not sequence.is_decoding]
        share = -(-sum(sequence.is_decoding for sequence in self._running) // self._lanes)
        decoding = sorted((s for s in ready if s.is_decoding), key=lambda s: s.last_step)[:share]
        # A step that names a token of the step just before would hold up the first stage.
        yield from [
            s for s in decoding if not s.next_is_named or plan.number - s.last_step >= self._lanes
        ]
        yield from prefilling
        while has_room and (sequence := self._admit(plan)):
            if sequence.backlog:
                yield sequence
        if not plan.runs:
            yield from decoding

    def _add_prefill(self, plan: StepPlan, sequence: TokenSequence) -> None:
        start, tokens = sequence.issued, sequence.tokens
        end = start + min(sequence.backlog, self._room(plan))
        scored = range(0)
        if sequence.unscored and start < len(tokens) - 1:
            first, spare = max(start, sequence.scored), self._spare_rows(plan)
            spare -= min(len(self._waiting), spare // 2)
            end = min(end, first + 1 + spare, len(tokens) - 1)
            scored = range(first, end)
        plan.tokens.extend(tokens[start:end])
        plan.prefilled.append(sequence)
        others = islice(self._waiting, _WAITING_COMPARED)
        sequence.checkpoints.update(map(sequence.pages_shared_with, others))
        drafting = None
        if sequence.uses_model:
            wanted = int(end == len(tokens))
            drafting = Drafting(following=tuple(tokens[start + 1 : end + 1]), guesses=wanted)
            sequence.draft = Draft(wanted=wanted)
        if end == len(tokens):
            self._add_draws(plan, sequence, [Row(sequence, end - 1)], drafting)
        else:
            forced = Steering(forced=tuple(tokens[at + 1] for at in scored)) if scored else None
            self._add_run(
                plan, sequence, end, [Row(sequence, at) for at in scored], forced, drafting
            )

    def _add_decode(self, plan: StepPlan, sequence: TokenSequence) -> None:
        start, is_ahead = sequence.issued, bool(sequence.awaited)
        if is_named := sequence.next_is_named:
            tokens = [~feed_index(*sequence.awaited[-1], self._limits)]
        elif not (tokens := self._window(plan, sequence)):
            return
        plan.tokens += tokens
        sequence.ahead += tokens if is_ahead else tokens[1:]
        known = len(sequence.tokens)
        positions = range(start, start + len(tokens))
        rows = [Row(sequence, at, at >= known and not is_named) for at in positions]
        wanted = sequence.draft.wanted
        drafting = None if wanted is None else Drafting(following=tuple(tokens[1:]), guesses=wanted)
        self._add_draws(plan, sequence, rows, drafting)

    def _window(self, plan: StepPlan, sequence: TokenSequence) -> list[int]:
        """Its next tokens, with as many guesses as there is room for. It preempts nobody."""
        first = len(sequence.awaited)
        room = min(self._room(plan), 1 + self._spare_rows(plan))
        count = min(sequence.draft.window, room, MAX_SHORT_RUN)
        tokens = [sequence.tokens[-1], *sequence.draft.tokens][first : first + count]
        sure = 0 if first else 1
        while len(tokens) > sure and not self._reserve(sequence, len(tokens), is_drafted=True):
            tokens.pop()
        return tokens

    def _add_draws(
        self, plan: StepPlan, sequence: TokenSequence, rows: list[Row], drafting: Drafting | None
    ) -> None:
        steering, first = sequence.steering(), len(plan.rows)
        self._add_run(plan, sequence, rows[-1].position + 1, rows, steering, drafting)
        sequence.is_decoding = True
        sequence.awaited += (Awaited(plan.number, row) for row in range(first, len(plan.rows)))

    def _add_run(
        self,
        plan: StepPlan,
        sequence: TokenSequence,
        end: int,
        rows: list[Row],
        steering: Steering | None,
        drafting: Drafting | None,
    ) -> None:
        tables = RunTables()
        for manager in self.managers:
            manager.describe(sequence, end, tables)
        plan.runs.append(
            Run(
                position=sequence.issued,
                count=end - sequence.issued,
                sampled=len(rows),
                sampling=sequence.draw if rows else None,
                steering=steering,
                drafting=drafting,
                **vars(tables),
            )
        )
        plan.rows += rows
        plan.extra_rows += max(0, len(rows) - 1)
        sequence.issued, sequence.last_step = end, plan.number

    def _room(self, plan: StepPlan) -> int:
        """For tokens. A long step is faster for each of them, but it would pause a stream."""
        limits = self._limits
        is_long = limits.long_step_tokens and not any(s.is_decoding for s in self._running)
        return max(0, (limits.most_tokens if is_long else limits.step_tokens) - len(plan.tokens))

    def _spare_rows(self, plan: StepPlan) -> int:
        return self._limits.step_rows - len(self._running) - plan.extra_rows

    def _reserve(self, sequence: TokenSequence, count: int, *, is_drafted: bool = False) -> bool:
        end = sequence.issued + min(count, self._limits.most_tokens)
        return all(manager.reserve(sequence, end, is_drafted) for manager in self.managers)

    def _reserve_for_running(self) -> tuple[list[TokenSequence], bool]:
        """Oldest first. Returns those that can run now, and whether all had room."""
        ready: list[TokenSequence] = []
        for sequence in self._running:
            while not self._reserve(sequence, sequence.length - sequence.issued):
                youngest = self._running[-1]
                if self._next and self._is_cheaper_to_lose(self._next, youngest):
                    self._unpin()
                    continue
                # The youngest waits with its state, since giving it up would only repeat its work.
                if youngest is sequence:
                    return ready, False
                self.preempt(youngest)
            if sequence.backlog:
                ready.append(sequence)
        return ready, True

    def _admit(self, plan: StepPlan) -> TokenSequence | None:
        is_full = len(self._running) >= self._limits.sequences or not self._spare_rows(plan)
        if is_full or not self._waiting:
            return None
        self._unpin()
        sequence = self._waiting[0]
        keys = sequence.keys(sequence.resumable_pages) if self.managers else []
        matches = [manager.match_prefix(keys) for manager in self.managers] or [{0}]
        prefix = max(set.intersection(*matches))
        # By the next step, the cache has what this one computes.
        if any(each.pages_shared_with(sequence) > prefix for each in plan.prefilled if keys):
            return None
        self._resume(sequence, prefix)
        if not self._reserve(sequence, sequence.length - sequence.issued):
            self._release(sequence)
            self._resume(sequence, prefix)
            self._next = sequence
            return None
        # Where one kind of state matched further than another, requests were seen to branch.
        sequence.checkpoints |= {prefix, max(matches[0]), *self._checkpoints_in(sequence)}
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.issued
        self._running.append(self._waiting.popleft())
        return sequence

    def _checkpoints_in(self, sequence: TokenSequence) -> list[int]:
        """The sparse ones may take a quarter of the recurrent slots."""
        last = (sequence.prompt_length - _REWRITTEN_TOKENS) // PAGE_TOKENS
        sparse = _SPARSE_CHECKPOINTS[: max(1, self._limits.recurrent_slots // 4)]
        return [last, *(last - back for back in sparse)]

    def _resume(self, sequence: TokenSequence, prefix: int) -> None:
        sequence.issued = prefix * PAGE_TOKENS
        for manager in self.managers:
            manager.resume(sequence)

    def _unpin(self) -> None:
        if self._next:
            self._release(self._next)
        self._next = None

    def _is_cheaper_to_lose(self, waiting: TokenSequence, youngest: TokenSequence) -> bool:
        own_work = youngest.issued - (youngest.cached_tokens or 0)
        return len(self._running) == 1 or waiting.issued <= own_work

    def _commit_state(self, sequence: TokenSequence) -> None:
        for manager in self.managers:
            manager.commit(sequence)

    def _evict(self, sequence: TokenSequence) -> None:
        self._running.remove(sequence)
        self._release(sequence)

    def _release(self, sequence: TokenSequence) -> None:
        for manager in self.managers:
            manager.release(sequence)
        sequence.forget_steps()
