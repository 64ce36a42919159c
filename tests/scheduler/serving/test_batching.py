from collections import deque
from itertools import count

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from lahar import Sampling
from lahar.protocol.steps import MAX_STEPS_IN_FLIGHT, PAGE_TOKENS, Limits
from lahar.scheduler.serving.batching import Batcher, Stream

CONTEXT = 3 * PAGE_TOKENS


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


class Rig:
    """A batcher, and a worker that knows a sequence only by what its pages hold."""

    def __init__(self, limits, lanes=1, depth=3):
        self.limits, self.depth = limits, depth
        self.batcher = Batcher(limits, lanes)
        self.flights = deque()
        self.owed = {}
        self.batches = []
        self._requests = count()
        self._cache, self._feed = {}, {}

    def add(self, prompt, max_length, stops=frozenset()):
        request = next(self._requests)
        self.owed[request] = deque(alone(prompt, max_length, stops)), stops
        self.batcher.add(Stream(request, list(prompt), max_length, stops, Sampling()))

    def issue(self):
        step = len(self.batches)
        if len(self.flights) == self.depth or not (batch := self.batcher.next_batch(step)):
            return False
        assert sum(run.count for run in batch.runs) == len(batch.tokens) <= self.limits.step_tokens
        assert len(batch.runs) <= self.limits.step_rows
        pages = [page for run in batch.runs for page in run.pages]
        assert len(set(pages)) == len(pages)
        assert set(pages) <= set(range(self.limits.kv_pages))
        self.batches.append(batch)
        self.flights.append(step)
        return True

    def finish(self):
        step = self.flights.popleft()
        for request, token, finish in self.batcher.finish(step, self._compute(step)):
            tokens, stops = self.owed[request]
            assert token == tokens.popleft()
            assert finish == (None if tokens else "stop" if token in stops else "length")
            if finish:
                del self.owed[request]

    def drain(self):
        for _ in range(100_000):
            if not self.issue():
                if not self.flights:
                    break
                self.finish()
        assert (self.owed, len(self.batcher)) == ({}, 0)
        assert sorted(self.batcher.pool.take(self.batcher.pool.free)) == [
            *range(self.limits.kv_pages)
        ]

    def _compute(self, step):
        batch, sampled = self.batches[step], []
        tokens = iter([self._feed[~token] if token < 0 else token for token in batch.tokens])
        for run in batch.runs:
            end = run.position + run.count
            slots = [(run.pages[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(end)]
            self._cache |= {slot: next(tokens) for slot in slots[run.position :]}
            sampled += [next_token(self._cache[slot] for slot in slots)] * run.sampled
        self._feed |= enumerate(sampled, step % MAX_STEPS_IN_FLIGHT * self.limits.step_rows)
        return sampled


class AnyOrder(RuleBasedStateMachine):
    rig = None

    @initialize(
        pages=st.integers(3, 6),
        rows=st.integers(1, 4),
        tokens=st.sampled_from([4, 50, 512]),
        lanes=st.integers(1, 3),
        depth=st.sampled_from([1, 3, MAX_STEPS_IN_FLIGHT - 1]),
    )
    def load(self, pages, rows, tokens, lanes, depth):
        limits = Limits(context=CONTEXT, kv_pages=pages, step_tokens=tokens, step_rows=rows)
        self.rig = Rig(limits, lanes, depth)

    @rule(
        length=st.sampled_from([1, 60, 63, 64, 65, 126, 128, CONTEXT - 1]),
        first=st.integers(0, 999),
        more=st.sampled_from([1, 2, 8, 70]),
        stops=st.frozensets(st.integers(0, 49), max_size=3),
    )
    def arrive(self, length, first, more, stops):
        self.rig.add(range(first, first + length), min(length + more, CONTEXT), stops)

    @precondition(lambda self: self.rig.owed)
    @rule(data=st.data())
    def cancel(self, data):
        request = data.draw(st.sampled_from(sorted(self.rig.owed)))
        self.rig.batcher.cancel(request)
        del self.rig.owed[request]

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


def test_decodes_are_spread_over_the_devices():
    rig = Rig(limits(4), lanes=2)
    for first in range(4):
        rig.add([first], 30)
    rig.drain()
    assert [len(batch.runs) for batch in rig.batches[:9]] == [4] + [2] * 8


def test_a_stream_that_lacks_a_page_waits_and_repeats_no_work():
    rig = Rig(limits(3))
    rig.add(range(65), 125)
    rig.add(range(64), 70)
    rig.drain()
    assert sum(len(batch.tokens) for batch in rig.batches) == 124 + 69


def test_the_oldest_stream_takes_the_pages_of_the_youngest():
    rig = Rig(limits(3))
    for first in range(3):
        rig.add(range(first, first + 60), CONTEXT)
    rig.drain()
    assert sum(run.position == 0 for batch in rig.batches for run in batch.runs) > 3
