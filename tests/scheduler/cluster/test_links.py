from itertools import permutations

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from lahar.protocol.measures import LinkSpeed
from lahar.scheduler.cluster.links import Links

WORKS = LinkSpeed(address="ipc:///x", latency_ns=1, gbps=1)
names = st.sampled_from("abcd")


class Measuring(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.links, self.members, self.running = Links(), set(), []

    @rule(name=names)
    def join_or_leave(self, name):
        if name in self.members:
            self.links.remove(name)
            self.running = [ends for ends in self.running if name not in ends]
        else:
            self.links.add(name, self.members, to_scheduler=False)
        self.members ^= {name}

    @rule(source=names, to=names)
    def doubt(self, source, to):
        self.links.doubt((source, to))
        assert (source, to) not in self.links.known

    @rule()
    def retry(self):
        self.links.retry_missing()

    @precondition(lambda self: self.running)
    @rule(result=st.sampled_from([WORKS, "no answer"]))
    def answer(self, result):
        self.links.measured(self.running.pop(0), result)

    @rule(source=names, to=names)
    def answer_unasked(self, source, to):
        if (source, to) not in self.running:
            assert not self.links.measured((source, to), WORKS)

    @invariant()
    def it_measures_until_every_link_is_known_and_one_at_a_time_for_each_worker(self):
        self.running += self.links.start()
        busy = [name for ends in self.running for name in ends]
        assert len(busy) == len(set(busy))
        assert set(busy) <= self.members
        assert self.links.is_settled == (
            self.links.known.keys() == set(permutations(self.members, 2))
        )
        assert self.links.is_settled or self.running
        assert not (self.links.is_settled and self.links.has_doubts)


TestMeasuring = Measuring.TestCase
