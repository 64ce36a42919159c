from collections import Counter, defaultdict, deque
from copy import deepcopy
from itertools import chain, count

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from lahar import Sampling
from lahar.protocol.steps import (
    MAX_SHORT_RUN,
    MAX_STEPS_IN_FLIGHT,
    NO_TOKEN,
    PAGE_TOKENS,
    Limits,
    pages_for,
)
from lahar.scheduler.serving.batching import Batcher
from lahar.scheduler.serving.masks import LateMasks
from lahar.scheduler.serving.sequences import Draft, TokenSequence
from lahar.worker.steps import sampled_rows

MASK = np.array([-1], np.int32)
CONTEXT = 5 * PAGE_TOKENS


def next_token(history):
    """A model whose answer depends on every token so far."""
    return hash(tuple(history)) % 50


def alone(prompt, max_length, stops):
    tokens = list(prompt)
    while len(tokens) < max_length:
        tokens.append(next_token(tokens))
        if tokens[-1] in stops:
            break
    return tokens[len(prompt) :]


def drafter(right, wrong=0, window=MAX_SHORT_RUN):
    """Guesses so many tokens rightly, and then some wrongly."""
    return lambda tokens: Draft(alone(tokens, len(tokens) + right, ()) + [77] * wrong, window)


def fitful(tokens):
    """Now drafts and now does not, and its errors lie at fixed places."""
    length = len(tokens)
    truth = enumerate(alone(tokens, length + length % 7, ()), length)
    return Draft([77 if at % 5 == 0 else token for at, token in truth], 1 + length % 3)


class Rig:
    """A batcher, and a worker that knows a sequence only by what its state holds."""

    def __init__(self, limits, lanes=1, depth=3):
        self.limits, self.depth = limits, depth
        self.batcher = Batcher(limits, lanes)
        self.masks, self.unmasked = LateMasks(), set()
        self.flights = deque()
        self.owed = {}
        self.batches = []
        self.most_commits = 0
        self._requests = count()
        self._pages = defaultdict(lambda: [None] * PAGE_TOKENS)
        self._cache, self._slots, self._feed = {}, {}, {}

    @property
    def computed(self):
        return sum(len(batch.tokens) for batch in self.batches)

    def add(self, prompt, max_length, stops=frozenset(), sampling=None, **extra):
        stream = TokenSequence(
            next(self._requests), list(prompt), max_length, stops, sampling or Sampling(), **extra
        )
        echoed = list(prompt)[1:] if stream.unscored else []
        self.owed[stream] = deque(echoed + alone(prompt, max_length, stops))
        self.batcher.add(stream)
        return stream

    def allow_all(self, is_quick=False):
        waiting = [s for s in self.owed if s.is_constrained and s.allowed is None]
        for stream in waiting:
            stream.allowed = MASK
            self.masks.asked(stream, 0, 0)
            self.masks.answered(stream, 0 if is_quick else 1)
        return bool(waiting)

    def issue(self):
        step, decoding = len(self.batches), [s for s in self.batcher.running if s.is_decoding]
        if len(self.flights) == self.depth or not (batch := self.batcher.plan_step(step)):
            return False
        pauses = any(stream.is_decoding for stream in decoding if stream not in batch.prefilled)
        most = self.limits.step_tokens if pauses else self.limits.most_tokens
        assert sum(run.count for run in batch.runs) == len(batch.tokens) <= most
        assert max(len(batch.runs), len(batch.rows)) <= self.limits.step_rows
        for window, size in {None: self.limits.kv_pages, **self.limits.window_pages}.items():
            tables = [run.window_pages[window] if window else run.pages for run in batch.runs]
            pages = [page for table in tables for page in table]
            assert set(pages) <= set(range(size))
            for run in batch.runs:
                written = run.in_window(window).pages[run.position // PAGE_TOKENS :]
                assert all(pages.count(page) == 1 for page in written)
        saved = [slot for run in batch.runs for _, slot in run.saves]
        assert len(set(saved)) == len(saved)
        assert set(saved) <= set(range(self.limits.recurrent_slots))
        for run in batch.runs:
            assert run.source not in saved or run.source == run.saves[-1].slot
            inner = [length % PAGE_TOKENS for length, _ in run.saves[:-1]]
            assert run.count <= MAX_SHORT_RUN or not any(inner)
        for stream, *_ in batch.rows:
            if stream.waits_for_masks and stream.awaited:
                assert (len(stream.awaited), stream.allowed is None) == (1, False)
        if any(run.steering and run.steering.awaits_mask for run in batch.runs):
            self.unmasked.add(step)
        self.masks.issued(batch)
        self.batches.append(batch)
        self.flights.append(step)
        return True

    def finish(self):
        """A step that still lacks a mask has run out of patience."""
        step = self.flights.popleft()
        self.unmasked -= {ready for ready, _ in self.masks.ready()}
        if step in self.unmasked:
            for stream in self.masks.overdue(1):
                self.batcher.preempt(stream)
            self.unmasked -= {ready for ready, _ in self.masks.ready()}
        assert step not in self.unmasked
        commits = self.batcher.finish(step, self._compute(step))
        self.most_commits = max(self.most_commits, len(commits))
        for stream, _, token, finish in commits:
            tokens = self.owed[stream]
            assert token == tokens.popleft()
            assert finish == (
                None if tokens else "stop" if token in stream.stop_tokens else "length"
            )
            if finish:
                del self.owed[stream]

    def drain(self):
        for _ in range(100_000):
            if not self.issue():
                if self.flights:
                    self.finish()
                elif not self.allow_all():
                    break
        assert (self.owed, len(self.batcher)) == ({}, 0)
        for pool in (deepcopy(manager.pool) for manager in self.batcher.managers):
            assert sorted(pool.take(pool.free)) == [*range(pool.size)]

    def _compute(self, step):
        batch, sampled = self.batches[step], []
        tokens = iter([self._feed[~token] if token < 0 else token for token in batch.tokens])
        for run in batch.runs:
            end = run.position + run.count
            for at in range(run.position, end):
                self._pages[run.pages[at // PAGE_TOKENS]][at % PAGE_TOKENS] = next(tokens)
            history = [*chain.from_iterable(self._pages[page] for page in run.pages)][:end]
            self._check_windows(run, history)
            self._check_recurrent(run, history)
            for row in sampled_rows([run]):
                seen, stream = history[: row.position + 1], batch.rows[len(sampled)].sequence
                forced = run.steering and row.forced(run.steering)
                sampled.append(next_token(seen) if forced is None else forced)
                if stream.sampling.has_penalty and forced is None:
                    self._check_penalties(row, seen, stream.prompt_length)
        self._feed |= enumerate(sampled, step % MAX_STEPS_IN_FLIGHT * self.limits.step_rows)
        return sampled

    def _check_penalties(self, row, seen, prompt_length):
        def found(token):
            return self._feed[~token] if token < 0 else token

        steering, counts = row.steering, Counter()
        for token, times in steering.generated[row.generated(steering)].tolist():
            counts[found(token)] += times
        assert counts == Counter(seen[prompt_length:])
        repeated = set(map(found, steering.repeated[row.repeated(steering)].tolist()))
        assert repeated == set(seen[-(row.sampling.repetition_window or len(seen)) :])

    def _check_windows(self, run, history):
        """A row of keys depends on every token up to its own."""
        writers = {}
        for window in self.limits.window_pages:
            pages = run.in_window(window).pages
            for at in range(max(0, run.position + 1 - window), len(history)):
                slot = window, pages[at // PAGE_TOKENS], at % PAGE_TOKENS
                if at >= run.position:
                    self._cache[slot] = history, at + 1
                writer, length = self._cache[slot]
                assert length == at + 1
                writers[window, id(writer)] = writer, length
        assert all(writer[:length] == history[:length] for writer, length in writers.values())

    def _check_recurrent(self, run, history):
        if self.limits.recurrent_slots:
            assert ([] if run.source is None else self._slots[run.source]) == history[
                : run.position
            ]
            assert run.saves[-1].length == len(history)
            self._slots |= {slot: history[:length] for length, slot in run.saves}


PENALISED, WINDOW = Sampling(presence_penalty=1, repetition_penalty=2), {"repetition_window": 3}
DRAFTERS = [drafter(*how) for how in [(3, 0), (1, 2), (0, 1), (30, 0), (3, 2, 1), (9, 3, 4)]]


class AnyOrder(RuleBasedStateMachine):
    rig = streams = None

    @initialize(
        pages=st.integers(5, 9),
        rows=st.sampled_from([1, 2, 3, 4, 8]),
        tokens=st.sampled_from([4, 50, 512]),
        longer=st.sampled_from([1, 4]),
        lanes=st.integers(1, 3),
        depth=st.sampled_from([1, 3, MAX_STEPS_IN_FLIGHT - 1]),
        windows=st.dictionaries(st.sampled_from([1, 20, 64, 70]), st.integers(0, 3), max_size=2),
        slots=st.sampled_from([0, 1, 2, 3, 5, 12]),
    )
    def load(self, pages, rows, tokens, longer, lanes, depth, windows, slots):
        limits = Limits(
            context=CONTEXT,
            kv_pages=pages,
            step_tokens=tokens,
            long_step_tokens=tokens * longer,
            step_rows=rows,
            window_pages={
                window: min(pages, pages_for(window) + 1 + pages_for(tokens * longer) + spare)
                for window, spare in windows.items()
            },
            recurrent_slots=slots,
        )
        self.rig, self.streams = Rig(limits, lanes, depth), []

    @rule(
        length=st.sampled_from([1, 60, 63, 64, 65, 126, 128, 200, CONTEXT - 1]),
        first=st.integers(0, 2),
        more=st.sampled_from([1, 2, 8, 70]),
        stops=st.frozensets(st.integers(0, 49), max_size=3),
        sampling=st.sampled_from([None, PENALISED, PENALISED.model_copy(update=WINDOW)]),
        drafter=st.sampled_from([None, None, fitful, *DRAFTERS]),
        is_masked=st.sampled_from([False, False, True]),
        echoes=st.sampled_from([False, False, False, True]),
    )
    def arrive(self, length, first, more, stops, is_masked, echoes, **extra):
        prompt = range(first, first + length)
        extra |= {"allowed": MASK if is_masked else None, "unscored": (length - 1) * echoes}
        self.streams.append(self.rig.add(prompt, min(length + more, CONTEXT), stops, **extra))

    @precondition(lambda self: self.streams)
    @rule(data=st.data())
    def continue_an_earlier_text(self, data):
        prompt = data.draw(st.sampled_from(self.streams)).tokens[: CONTEXT - 2]
        self.rig.add([*prompt, 7], CONTEXT, frozenset(range(5)))

    @rule(is_quick=st.booleans())
    def allow(self, is_quick):
        self.rig.allow_all(is_quick)

    @precondition(lambda self: self.rig.owed)
    @rule(data=st.data())
    def cancel(self, data):
        stream = data.draw(st.sampled_from(list(self.rig.owed)))
        self.rig.batcher.cancel(stream)
        del self.rig.owed[stream]

    @rule(moves=st.lists(st.booleans(), min_size=1, max_size=20))
    def advance(self, moves):
        for finishes in moves:
            (self.rig.finish if finishes and self.rig.flights else self.rig.issue)()

    @invariant()
    def it_holds_the_open_requests(self):
        assert len(self.rig.batcher) == len(self.rig.owed)

    def teardown(self):
        if self.rig:
            self.rig.drain()


TestAnyOrder = AnyOrder.TestCase


def limits(pages, step_tokens=512):
    return Limits(context=CONTEXT, kv_pages=pages, step_tokens=step_tokens, step_rows=8)


def test_a_decode_runs_ahead_of_its_tokens():
    rig = Rig(limits(3))
    rig.add([7, 8], 20)
    assert [rig.issue() for _ in range(3)] == [True] * 3
    assert [batch.tokens for batch in rig.batches] == [[7, 8], [~0], [~8]]
    rig.drain()


def test_a_long_prompt_does_not_stall_a_decode():
    rig = Rig(limits(6, step_tokens=10))
    rig.add([1], 50)
    rig.issue()
    rig.add(range(90), 91)
    rig.drain()
    assert [[run.count for run in batch.runs] for batch in rig.batches[1:11]] == [[1, 9]] * 10


def test_steps_are_long_only_while_no_stream_decodes():
    rig = Rig(limits(6, step_tokens=10).model_copy(update={"long_step_tokens": 40}))
    rig.add(range(95), 98)
    rig.add(range(1, 60), 60)
    rig.drain()
    counts = [[run.count for run in batch.runs] for batch in rig.batches]
    # Two more steps are issued before the first stream is seen to have ended.
    assert counts == [[40], [40], [15], [1, 9], [1, 9], [10], [10], [21]]


def test_decodes_are_spread_over_the_devices():
    rig = Rig(limits(4), lanes=2)
    for first in range(4):
        rig.add([first], 30)
    rig.drain()
    assert [len(batch.runs) for batch in rig.batches[:9]] == [4] + [2] * 8


def test_a_stream_that_lacks_a_page_waits_and_repeats_no_work():
    rig = Rig(limits(3))
    rig.add(range(65), 125)
    rig.add(range(1, 65), 70)
    rig.drain()
    assert sum(len(batch.tokens) for batch in rig.batches) == 124 + 69


def test_the_oldest_stream_takes_the_pages_of_the_youngest():
    rig = Rig(limits(3))
    for first in range(3):
        rig.add(range(first, first + 60), 3 * PAGE_TOKENS)
    rig.drain()
    assert rig.batcher.status().preemptions > 0


def cached_of(rig, prompt, more=1):
    stream = rig.add(prompt, len(prompt) + more)
    rig.drain()
    return stream.cached_tokens


def test_whole_pages_of_a_prefix_are_reused_but_never_the_last_token():
    rig = Rig(limits(9))
    prompts = [range(130), range(130), range(128), [*range(100), *range(30)], range(1, 131)]
    assert [cached_of(rig, prompt) for prompt in prompts] == [0, 128, 64, 64, 0]
    assert [len(batch.tokens) for batch in rig.batches] == [130, 2, 64, 66, 130]


def test_a_page_counts_only_after_the_same_earlier_pages():
    rig = Rig(limits(9))
    cached_of(rig, [1] * 64 + [2] * 65)
    assert cached_of(rig, [2] * 65) == 0


def test_generated_tokens_are_cached_for_the_next_turn():
    rig = Rig(limits(9))
    stream = rig.add(range(60), 70)
    rig.drain()
    assert cached_of(rig, stream.tokens) == 64


def test_tokens_sampled_past_a_stop_are_not_cached():
    rig, prompt = Rig(limits(9)), list(range(62))
    past_the_stop = prompt + alone(prompt, 66, frozenset())
    rig.add(prompt, 100, frozenset(past_the_stop[62:63]))
    rig.drain()
    assert sum(len(batch.tokens) for batch in rig.batches) == 64
    assert cached_of(rig, past_the_stop) == 0


def test_the_least_recently_used_prefix_is_evicted():
    rig = Rig(limits(3))
    a, b, c = ([first] * 65 for first in range(3))
    assert [cached_of(rig, prompt) for prompt in (a, b, a, c, a, b)] == [0, 0, 64, 0, 64, 0]


def test_a_prefix_is_shared_while_its_first_user_runs():
    rig = Rig(limits(4, step_tokens=64))
    streams = [rig.add(range(130), 140) for _ in range(2)]
    rig.drain()
    assert [stream.cached_tokens for stream in streams] == [0, 128]
    assert any(len(batch.runs) == 2 for batch in rig.batches)


def test_a_stream_that_waits_for_its_mask_stalls_no_other():
    rig = Rig(limits(6))
    held, free = rig.add([1], 30, allowed=MASK), rig.add([2], 30)
    while rig.issue() or rig.flights:
        rig.finish()
    assert (len(held.tokens), len(free.tokens)) == (2, 30)
    rig.drain()


def test_logits_that_are_not_finite_end_only_their_sequence():
    rig = Rig(limits(6))
    broken, sound = rig.add([1], 30), rig.add([2], 30)
    rig.issue()
    commits = rig.batcher.finish(0, [NO_TOKEN, 5])
    assert [(each.sequence, each.token) for each in commits] == [(broken, NO_TOKEN), (sound, 5)]
    assert (broken.tokens, len(rig.batcher)) == ([1], 1)


KINDS = {"windowed": {"window_pages": {128: 24}}, "recurrent": {"recurrent_slots": 6}}
each_kind = pytest.mark.parametrize("state", KINDS.values(), ids=KINDS)


def roomy(state):
    return Limits(context=8192, kv_pages=256, step_tokens=512, step_rows=16, **state)


@each_kind
def test_one_step_commits_the_right_part_of_a_draft(state):
    rig = Rig(roomy(state))
    rig.add(range(50), 150, drafter=drafter(3, 1))
    rig.drain()
    # Before the first draft, plain steps run ahead.
    assert rig.most_commits == 4
    assert len(rig.batches) <= 100 / 4 + rig.depth + 1


@each_kind
def test_windows_follow_each_other_without_waiting(state):
    rig = Rig(roomy(state | {"recurrent_slots": 12} if "recurrent_slots" in state else state))
    stream = rig.add(range(50), 150, drafter=drafter(5, window=2))
    rig.issue()
    rig.finish()
    assert [rig.issue() for _ in range(3)] == [True] * 3
    expected = alone(range(50), 56, ())
    assert [batch.tokens for batch in rig.batches[1:]] == [expected[n : n + 2] for n in (0, 2, 4)]
    rig.drain()
    assert len(stream.tokens) == 150


@pytest.mark.parametrize("extra", [{"sampling": PENALISED}, {"allowed": MASK}], ids=str)
def test_a_penalty_or_a_quick_mask_does_not_stop_a_stream_from_running_ahead(extra):
    rig = Rig(limits(3))
    rig.add([7, 8], 20, **extra)
    rig.issue()
    rig.finish()
    rig.allow_all(is_quick=True)
    assert [rig.issue() for _ in range(3)] == [True] * 3
    rig.drain()


def test_a_mask_that_comes_too_late_costs_only_its_own_stream():
    rig = Rig(limits(6))
    late, free = rig.add([1], 30, allowed=MASK), rig.add([2], 30)
    rig.issue()
    rig.finish()
    rig.allow_all(is_quick=True)
    while rig.issue() or rig.flights:
        rig.issue() or rig.finish()
    assert (len(late.tokens), len(free.tokens)) == (3, 30)
    rig.allow_all(is_quick=True)
    assert late.waits_for_masks
    rig.drain()


@each_kind
@pytest.mark.parametrize("keeps_answers", [False, True], ids=["chat", "tool loop"])
def test_each_turn_computes_little_more_than_what_is_new(state, keeps_answers):
    """A chat's template drops the reasoning, and the three tokens that opened it."""
    rig, history = Rig(roomy(state)), [*range(100, 700)]
    for turn in range(10):
        new = [1000 + turn] * 97
        prompt = [*history, *new, 51, 52, 53]
        stream = rig.add(prompt, len(prompt) + 210)
        rig.drain()
        if turn:
            assert len(prompt) - stream.cached_tokens < 97 + 3 + 30 + PAGE_TOKENS + 8
        history = stream.tokens if keeps_answers else [*history, *new, *stream.tokens[-30:]]


@each_kind
@pytest.mark.parametrize("gap", [0, 2, None], ids=["at once", "in its prefill", "in turn"])
def test_ten_clients_compute_a_shared_prompt_about_once(state, gap):
    rig = Rig(roomy(state))
    for client in range(10):
        rig.add([*range(100, 4100), *[5000 + client] * 90], 4100)
        if gap is None:
            rig.drain()
        for _ in range(gap or 0):
            rig.issue() or rig.finish()
    rig.drain()
    assert rig.computed < 4000 + 10 * (100 + PAGE_TOKENS) + 2 * PAGE_TOKENS


def test_a_window_holds_only_its_last_pages():
    rig = Rig(roomy({"window_pages": {128: 2 + 1 + 8}}))
    rig.add(range(4000), 4200)
    rig.drain()
    assert rig.computed == 4199
