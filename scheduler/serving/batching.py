"""Decides which tokens go into each step. It touches no socket and no clock.

Steps run ahead of their results: a step may name a token that an earlier one has yet to sample.
Only committed tokens count, so whatever is in flight can be thrown away and computed again.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from lahar.protocol.messages import FinishReason
from lahar.protocol.status import ServingStatus
from lahar.protocol.steps import MAX_SHORT_RUN, NO_TOKEN, PAGE_TOKENS, Limits, Run, feed_index
from lahar.scheduler.serving.sequences import Awaited, TokenSequence
from lahar.scheduler.serving.state import managers_for
from lahar.scheduler.serving.state.manager import RunTables

# A chat template rewrites the last few tokens of a prompt when the next turn comes.
_REWRITTEN_TOKENS = 8
# Checkpoints before a prompt's last, in pages: an edit near the end is likelier than one far back.
_SPARSE_CHECKPOINTS = (2, 8, 32, 128, 512)
_WAITING_COMPARED = 8


@dataclass
class StepPlan:
    number: int
    runs: list[Run] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    prefilled: list[TokenSequence] = field(default_factory=list)
    sampled: list[TokenSequence] = field(default_factory=list)
    """One for each output row."""
    drafted: int = 0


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
        self._in_flight: dict[int, list[TokenSequence]] = {}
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

    def cancel(self, sequence: TokenSequence) -> None:
        if sequence in self._running:
            self._evict(sequence)
        else:
            self._unpin()
            self._waiting.remove(sequence)

    def forget_prefixes(self) -> None:
        for manager in self.managers:
            manager.pool.forget_all()

    def plan_step(self, number: int) -> StepPlan | None:
        """What that step should carry, if there is anything to do now."""
        plan = StepPlan(number)
        for sequence in self._in_turn(plan):
            self._add_run(plan, sequence)
            if len(plan.tokens) == self._limits.step_tokens:
                break
        if not plan.runs:
            return None
        # Only now, since what this frees or caches is not for the runs of this same step.
        for sequence in plan.prefilled:
            self._commit_state(sequence)
        self._in_flight[number] = plan.sampled
        return plan

    def finish(self, step: int, tokens: Sequence[int]) -> list[Commit]:
        """Takes the tokens that the oldest step in flight sampled."""
        commits: list[Commit] = []
        for row, sequence in enumerate(self._in_flight.pop(step)):
            if sequence.awaited and sequence.awaited[0][:2] == (step, row):
                commits += self._accept(sequence, sequence.awaited.popleft(), tokens)
        return commits

    def _accept(
        self, sequence: TokenSequence, awaited: Awaited, tokens: Sequence[int]
    ) -> list[Commit]:
        """A drafted token stands if it is the one that was drawn at its position."""
        commits: list[Commit] = []
        for row, guess in enumerate((*awaited.draft, None), awaited.row):
            if (token := tokens[row]) == NO_TOKEN:
                self._evict(sequence)
                return [*commits, Commit(sequence, row, token, None)]
            commits.append(Commit(sequence, row, token, finish := sequence.commit(token)))
            if finish or token != guess:
                break
        if awaited.draft:
            sequence.issued = len(sequence.tokens) - 1
            for manager in self.managers:
                manager.rollback(sequence)
        self._commit_state(sequence)
        if finish:
            self._evict(sequence)
        return commits

    def _in_turn(self, plan: StepPlan) -> Iterator[TokenSequence]:
        """Decodes, then prefills, then new sequences. Those are admitted only if there is room."""
        ready, has_room = self._reserve_for_running()
        prefilling = [sequence for sequence in ready if not sequence.is_decoding]
        share = -(-sum(sequence.is_decoding for sequence in self._running) // self._lanes)
        decoding = sorted((s for s in ready if s.is_decoding), key=lambda s: s.last_step)[:share]
        # A step that names a token of the step just before would hold up the first stage.
        yield from [
            s for s in decoding if not s.awaited or plan.number - s.last_step >= self._lanes
        ]
        yield from prefilling
        while has_room and (sequence := self._admit(plan)):
            if sequence.backlog:
                yield sequence
        if not plan.runs:
            yield from decoding

    def _add_run(self, plan: StepPlan, sequence: TokenSequence) -> None:
        start, backlog = sequence.issued, sequence.backlog
        count = min(backlog, self._limits.step_tokens - len(plan.tokens))
        if start < len(sequence.tokens):
            plan.tokens.extend(sequence.tokens[start : start + count])
        else:
            step, row, _ = sequence.awaited[-1]
            plan.tokens.append(~feed_index(step, row, self._limits))
        if not sequence.is_decoding:
            plan.prefilled.append(sequence)
            others = islice(self._waiting, _WAITING_COMPARED)
            sequence.checkpoints.update(map(sequence.pages_shared_with, others))
        draft = self._draft(plan, sequence) if sequence.drafter and sequence.is_decoding else ()
        sampled = 1 + len(draft) if count == backlog else 0
        end, tables = start + count + len(draft), RunTables()
        for manager in self.managers:
            manager.describe(sequence, end, tables)
        plan.runs.append(
            Run(
                position=start,
                count=end - start,
                sampled=sampled,
                sampling=sequence.draw if sampled else None,
                steering=sequence.steering() if sampled else None,
                **vars(tables),
            )
        )
        sequence.issued, sequence.last_step = end, plan.number
        if sampled:
            sequence.is_decoding = True
            sequence.awaited.append(Awaited(plan.number, len(plan.sampled), draft))
            plan.sampled += [sequence] * sampled

    def _draft(self, plan: StepPlan, sequence: TokenSequence) -> Sequence[int]:
        """Adds as much of a draft as there is room for. It preempts nobody."""
        assert sequence.drafter
        most = min(
            0 if sequence.needs_each_token else MAX_SHORT_RUN - 1,
            sequence.max_length - 1 - len(sequence.tokens),
            self._limits.step_tokens - len(plan.tokens),
            self._limits.step_rows - len(self._running) - plan.drafted,
        )
        draft = list(sequence.drafter(sequence.tokens)[:most])
        while draft and not self._reserve(sequence, 1 + len(draft), is_drafted=True):
            draft.pop()
        plan.tokens += draft
        plan.drafted += len(draft)
        return draft

    def _reserve(self, sequence: TokenSequence, count: int, *, is_drafted: bool = False) -> bool:
        end = sequence.issued + min(count, self._limits.step_tokens)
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
                self._preemptions += 1
                self._waiting.appendleft(youngest)
                self._evict(youngest)
            if sequence.backlog:
                ready.append(sequence)
        return ready, True

    def _admit(self, plan: StepPlan) -> TokenSequence | None:
        if not self._waiting or len(self._running) + plan.drafted >= self._limits.step_rows:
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
