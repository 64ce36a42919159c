"""A program's requests for tokens: checks them on the way in, and routes their tokens out."""

import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from lahar.protocol import messages as m
from lahar.protocol.errors import GraphError, LaharError
from lahar.protocol.status import ServingStatus
from lahar.protocol.steps import NO_TOKEN, NOT_FINITE, Limits
from lahar.protocol.timing import RequestTimes
from lahar.protocol.values import Array
from lahar.scheduler.serving.batching import Batcher, Commit, Row
from lahar.scheduler.serving.inputs import GraphInterface
from lahar.scheduler.serving.masks import LateMasks
from lahar.scheduler.serving.pipeline import IssuedStep, Phase, Pipeline
from lahar.scheduler.serving.sequences import TokenSequence
from lahar.scheduler.serving.speculation.drafting import Guesser, load_of
from lahar.scheduler.serving.speculation.pace import Load, Pace
from lahar.scheduler.serving.speculation.pending import PendingDrafts
from lahar.scheduler.serving.stopwatch import Stopwatch

MAX_SEQUENCES = 4096

# JSON has no infinity, and OpenAI's API reports this for an impossible token.
_IMPOSSIBLE = -9999.0

OnEnd = Callable[..., None]
"""Takes the fields of a `RequestTimed`, but for its program."""


class Generator:
    def __init__(
        self, interface: GraphInterface, limits: Limits, lanes: int, on_end: OnEnd
    ) -> None:
        assert interface.loop
        self._interface, self._loop = interface, interface.loop
        self._sequences: dict[tuple[bytes, int], TokenSequence] = {}
        self._stopwatches: dict[TokenSequence, Stopwatch] = {}
        self._on_end = on_end
        self._drafted = self._accepted = 0
        self._start(limits, lanes, preemptions=0)

    def _start(self, limits: Limits, lanes: int, preemptions: int) -> None:
        self.batcher = Batcher(limits, lanes, preemptions)
        self.late_masks = LateMasks()
        self.held: list[TokenSequence] = []
        """Requests that came while `is_holding`. They wait outside the batcher."""
        self.is_holding = False
        self._limits = limits
        self._pace, self._load = Pace(lanes), load_of((), limits)
        self._rows: dict[int, list[Row]] = {}
        """Of each step whose tokens are yet to be taken."""
        self._drafts = PendingDrafts(limits, self._loop.vocabulary)

    def status(self) -> ServingStatus:
        status = self.batcher.status()
        totals = {"drafted_tokens": self._drafted, "accepted_tokens": self._accepted}
        return status.model_copy(update=totals | {"waiting": status.waiting + len(self.held)})

    def longest(self) -> int:
        """The context in which all its sequences could finish."""
        return max((sequence.max_length for sequence in self._sequences.values()), default=0)

    def restart(self, limits: Limits, lanes: int) -> list[tuple[bytes, m.Failed]]:
        """With an empty KV cache, which the sequences' committed tokens fill again.

        Returns the refusals for sequences that are already too long for it.
        """
        self._start(limits, lanes, self.batcher.status().preemptions)
        refusals = []
        for sequence in list(self._sequences.values()):
            sequence.forget_steps()
            self._stopwatches[sequence].moves += self._stopwatches[sequence].has_started
            sequence.max_length = min(sequence.max_length, limits.context)
            if len(sequence.tokens) < limits.context:
                self.batcher.add(sequence)
            else:
                self._end(sequence, "failed")
                reason = f"the context shrank to {limits.context:,} tokens when a worker left"
                refusals.append(
                    (sequence.client, m.Failed(request=sequence.request, reason=reason))
                )
        return refusals

    def add(self, client: bytes, request: m.Generate) -> None:
        self._check(client, request)
        prompt, drafter = array("i", request.prompt.tobytes()), None
        speculates, sampling = request.speculates and request.allowed is None, request.sampling
        uses_model = speculates and bool(self._loop.drafts)
        if (sampling.repetition_window or 0) >= self._limits.context:
            sampling = sampling.model_copy(update={"repetition_window": None})
        if speculates:
            prediction = self._prediction(request.prediction)
            drafter = Guesser(prompt, prediction, self._conditions, uses_model=uses_model)
        sequence = self._sequences[client, request.request] = TokenSequence(
            request.request,
            prompt,
            min(len(prompt) + request.max_tokens, self._limits.context),
            frozenset(id for id in request.stop_tokens if id < self._loop.vocabulary),
            sampling,
            client,
            request.logprobs,
            None if request.allowed is None else self._mask(request.allowed),
            min_length=len(prompt) + request.min_tokens,
            unscored=len(prompt) - 1 if request.echo else 0,
            drafter=drafter,
            uses_model=uses_model,
        )
        self._stopwatches[sequence] = Stopwatch(time.perf_counter_ns())
        (self.held.append if self.is_holding else self.batcher.add)(sequence)

    def release(self) -> None:
        for sequence in self.held:
            self.batcher.add(sequence)
        self.held, self.is_holding = [], False

    def allow(self, client: bytes, allow: m.Allow) -> None:
        """A refusal ends the request, as any other does."""
        if not (sequence := self._sequences.get((client, allow.request))):
            return
        try:
            if not sequence.is_constrained or sequence.allowed is not None:
                raise LaharError("allow follows each token of a generation that began with a mask")
            sequence.allowed = self._mask(allow.allowed)
            self.late_masks.answered(sequence, time.perf_counter())
        except LaharError:
            self.cancel(client, allow.request)
            raise

    def cancel(self, client: bytes, request: int) -> None:
        if sequence := self._sequences.get((client, request)):
            self._end(sequence, "closed")
            (self.held.remove if sequence in self.held else self.batcher.cancel)(sequence)

    def cancel_all(self, client: bytes) -> None:
        for key in [key for key in self._sequences if key[0] == client]:
            self.cancel(*key)

    def issue(self, pipeline: Pipeline) -> bool:
        """Whether there was a step to issue."""
        if not (plan := self.batcher.plan_step(pipeline.next_step)):
            return False
        loop, outputs = self._loop, [self._loop.sampled]
        if loop.logprobs and any(row.sequence.logprobs is not None for row in plan.rows):
            outputs.append(loop.logprobs)
        if loop.drafts and any(run.drafting for run in plan.runs):
            outputs.append(loop.drafts)
        phase: Phase = "prefill" if plan.prefilled else "decode"
        pipeline.issue(
            phase, plan.runs, {loop.input: np.array(plan.tokens, np.int32)}, outputs, loop.input
        )
        self._rows[plan.number] = plan.rows
        for sequence in plan.prefilled:
            self._stopwatches[sequence].started(time.perf_counter_ns())
        self.late_masks.issued(plan)
        return True

    def send_masks(self, pipeline: Pipeline) -> None:
        """Those that steps in flight are waiting for. A sequence that is too slow is left out."""
        for sequence in self.late_masks.overdue(time.perf_counter()):
            self.batcher.preempt(sequence)
        for step, allowed in self.late_masks.ready():
            pipeline.send_masks(step, self._loop.sampled, allowed)

    def retire(self, issued: IssuedStep) -> list[tuple[bytes, m.Message]]:
        """The step's tokens, and its failures, each with its client."""
        self._measure(issued)
        replies = self._commit(issued) if issued.step in self._rows else []
        if self._loop.drafts in issued.outputs:
            self._drafts.take(issued.outputs[self._loop.drafts or ""].tolist())
        return replies

    def commit_early(self, issued: IssuedStep) -> list[tuple[bytes, m.Message]]:
        """Takes the tokens of a step that is still drafting, so that the next can follow at once.

        A request's last token waits for `retire`, since a client must have every timing by then.
        """
        drawn = zip(
            self._rows[issued.step], issued.outputs[self._loop.sampled].tolist(), strict=True
        )
        may_end = any(row.sequence.would_end(row.position + 1, token) for row, token in drawn)
        return [] if may_end else self._commit(issued)

    def _commit(self, issued: IssuedStep) -> list[tuple[bytes, m.Message]]:
        items: dict[bytes, list[m.Committed]] = defaultdict(list)
        failures: list[tuple[bytes, m.Message]] = []
        with self._drafts.named(issued.step, issued.runs, self._rows[issued.step]):
            commits = self.batcher.finish(issued.step, issued.outputs[self._loop.sampled].tolist())
        self._count(issued, commits)
        now_ns = time.perf_counter_ns()
        step_s = sum(issued.stages_s) or (now_ns - issued.issued_ns) / 1e9
        for sequence, row, token, finish in commits:
            if token == NO_TOKEN:
                self._end(sequence, "failed")
                failures.append(
                    (sequence.client, m.Failed(request=sequence.request, reason=NOT_FINITE))
                )
                continue
            logprobs = None
            if sequence.logprobs is not None and self._loop.logprobs:
                logprobs = _logprobs(issued.outputs[self._loop.logprobs][row], sequence.logprobs)
            if sequence.is_constrained:
                self.late_masks.asked(sequence, time.perf_counter(), step_s)
            cached, predicted = sequence.cached_tokens or 0, _predicted_tokens(sequence)
            stopwatch = self._stopwatches[sequence]
            times = stopwatch.times if stopwatch.token(now_ns, sequence.preemptions) else None
            times = self._end(sequence, finish) if finish else times
            items[sequence.client].append(
                m.Committed(sequence.request, token, finish, cached, logprobs, predicted, times)
            )
        return [(client, m.Tokens(items=tuple(own))) for client, own in items.items()] + failures

    def _end(self, sequence: TokenSequence, outcome: str) -> RequestTimes:
        del self._sequences[sequence.client, sequence.request]
        times = self._stopwatches.pop(sequence).stopped(time.perf_counter_ns())
        self._on_end(
            outcome=outcome,
            prompt_tokens=sequence.prompt_length,
            cached_tokens=sequence.cached_tokens or 0,
            tokens=len(sequence.tokens) - sequence.prompt_length,
            **times._asdict(),
        )
        return times

    def _measure(self, issued: IssuedStep) -> None:
        stages_s = issued.stages_s
        measure = self._pace.measure if issued.phase == "decode" else self._pace.measure_prefill
        measure(sum(run.count for run in issued.runs), stages_s)
        draft_ns = sum(span.draft_ns for span in issued.spans.values())
        if draft_ns and issued.phase == "decode":
            passes = max(run.drafting.guesses for run in issued.runs if run.drafting)
            self._pace.measure_guess(draft_ns / max(1, passes) / 1e9)
        if issued.was_alone:
            setup_ns = sum(span.setup_ns for span in issued.spans.values())
            trip_ns = time.perf_counter_ns() - issued.issued_ns - setup_ns - draft_ns
            self._pace.measure_overhead(trip_ns / 1e9 - sum(stages_s))
        self._load = load_of(self.batcher.running, self._limits)

    def _count(self, issued: IssuedStep, commits: list[Commit]) -> None:
        rows = self._rows.pop(issued.step)
        used = [rows[commit.row] for commit in commits if commit.token != NO_TOKEN]
        issued.drafted = sum(row.is_guess for row in rows)
        issued.accepted = sum(row.is_guess for row in used)
        issued.committed = sum(row.position + 1 >= row.sequence.prompt_length for row in used)
        self._drafted += issued.drafted
        self._accepted += issued.accepted

    def _conditions(self) -> tuple[Pace, Load]:
        return self._pace, self._load

    def _prediction(self, tokens: Array | None) -> Sequence[int]:
        if tokens is None or not tokens.size:
            return ()
        if tokens.ndim != 1 or tokens.dtype != np.int32:
            raise GraphError("a prediction is a flat int32 array")
        self._interface.check_ids(self._loop.input, int(tokens.min()), int(tokens.max()))
        return array("i", tokens[: self._limits.context].tobytes())

    def _check(self, client: bytes, request: m.Generate) -> None:
        loop, prompt = self._loop, request.prompt
        if len(self._sequences) >= MAX_SEQUENCES:
            raise LaharError(f"a program takes at most {MAX_SEQUENCES:,} requests at once")
        if (client, request.request) in self._sequences:
            raise LaharError(f"request {request.request} is already in use")
        if prompt.ndim != 1 or prompt.dtype != np.int32:
            raise GraphError("a prompt is a flat int32 array")
        if not len(prompt):
            raise GraphError("the prompt is empty")
        self._interface.check_ids(loop.input, int(prompt.min()), int(prompt.max()))
        if len(prompt) >= self._limits.context:
            raise GraphError(
                f"a prompt of {len(prompt):,} tokens leaves no room in a context of "
                f"{self._limits.context:,}"
            )
        if (highest := max(request.sampling.logit_bias, default=0)) >= loop.vocabulary:
            raise GraphError(
                f"logit_bias names token {highest}, but ids end at {loop.vocabulary - 1}"
            )
        if request.logprobs is not None and (
            not loop.logprobs or request.logprobs > loop.top_count
        ):
            raise GraphError(
                f"this needs a graph with a top_logprobs node, of count {request.logprobs} or more"
            )

    def _mask(self, allowed: Array) -> Array:
        """The mask, cut or padded to the vocabulary."""
        if allowed.ndim != 1 or allowed.dtype != np.int32:
            raise GraphError("a mask of allowed tokens is a flat int32 array")
        words, spare_bits = -(-self._loop.vocabulary // 32), -self._loop.vocabulary % 32
        mask = np.zeros(words, np.int32)
        mask[: len(allowed)] = allowed[:words]
        mask.view(np.uint32)[-1] &= 0xFFFFFFFF >> spare_bits
        if not mask.any():
            raise GraphError("the mask allows no token")
        return mask


def _predicted_tokens(sequence: TokenSequence) -> int:
    drafter = sequence.drafter
    return drafter.predicted_tokens(sequence.tokens) if isinstance(drafter, Guesser) else 0


def _logprobs(pairs: Array, count: int) -> m.Logprobs:
    values = np.fmax(pairs[: 1 + count, 1], _IMPOSSIBLE).clip(max=0).tolist()
    ids = pairs[1 : 1 + count, 0].astype(int).tolist()
    return m.Logprobs(values[0], tuple(zip(ids, values[1:], strict=True)))
