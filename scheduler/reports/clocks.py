"""Puts every clock on the scheduler's timeline.

Nothing arrives before it is sent, so each message bounds the offset between two clocks. The
estimate lies in the middle of what all messages allow, and the uncertainty reaches to its edges.
"""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Literal, NamedTuple, TypeAlias

from lahar.protocol.timing import GpuRun

# Quartz clocks keep their rate to better than one part in this many.
_DRIFT = 10_000
_UNBOUNDED = 2**80


class Clock(NamedTuple):
    kind: Literal["scheduler", "worker", "gpu", "client"]
    worker: str = ""

    def __str__(self) -> str:
        return self.worker if self.kind == "worker" else f"{self.worker} {self.kind}".strip()


SCHEDULER, CLIENT = Clock("scheduler"), Clock("client")

Crossing: TypeAlias = tuple[Clock, int, Clock, int]
"""A departure on one clock, and the arrival on another."""

_Lags: TypeAlias = dict[tuple[Clock, Clock], int]


class Clocks:
    def __init__(self) -> None:
        self.offsets_ns: dict[Clock, int] = {SCHEDULER: 0}
        """How far each clock is ahead of the scheduler's. A GPU's is against its worker's."""
        self.uncertainties_ns: dict[Clock, int] = {}
        self._least: _Lags = {}
        self._jumped: set[Clock] = set()
        """Those whose bounds contradict one another."""
        self._updated_ns = 0

    def update(self, crossings: Iterable[Crossing], first_ns: int, last_ns: int) -> None:
        """Takes the crossings of a few steps. Older bounds loosen as the clocks may drift."""
        fresh: _Lags = {}
        for source, sent_ns, target, arrived_ns in crossings:
            if source != target and arrived_ns - sent_ns < fresh.get((source, target), _UNBOUNDED):
                fresh[source, target] = arrived_ns - sent_ns
        aged_ns = abs(last_ns - self._updated_ns) // _DRIFT
        self._least = {pair: lag_ns + aged_ns for pair, lag_ns in self._least.items()}
        for pair, lag_ns in fresh.items():
            self._least[pair] = min(lag_ns, self._least.get(pair, _UNBOUNDED))
        self._updated_ns, slack_ns = last_ns, abs(last_ns - first_ns) // _DRIFT
        self._solve(slack_ns)
        if self._jumped:
            self._least = fresh
            self._solve(slack_ns)

    def least_lag_ns(self, source: Clock, target: Clock) -> int:
        """The least of arrival less departure, each on its own clock."""
        return self._least.get((source, target), 0)

    def began_ns(self, worker: Clock, run: GpuRun) -> int:
        """When a GPU began a run, on its worker's clock."""
        gpu = Clock("gpu", worker.worker)
        latest_ns = run.signalled_ns - (run.ended_ns - run.began_ns)
        estimate_ns = latest_ns if gpu in self._jumped else run.began_ns - self.offsets_ns[gpu]
        return max(run.submitted_ns, min(estimate_ns, latest_ns))

    def _solve(self, slack_ns: int) -> None:
        clocks = sorted({clock for pair in self._least for clock in pair})
        hosts = [SCHEDULER, *(clock for clock in clocks if clock.kind == "worker")]
        most = self._most_ahead(hosts, slack_ns)
        self._jumped.clear()
        for clock in hosts[1:]:
            # Each host's midpoints satisfy every bound, and so does their mean.
            doubled = (
                most[origin, clock]
                - most[clock, origin]
                - (most[origin, SCHEDULER] - most[SCHEDULER, origin])
                for origin in hosts
            )
            offset_ns = sum(doubled) // (2 * len(hosts))
            self._set(clock, offset_ns, -most[clock, SCHEDULER], most[SCHEDULER, clock])
        for gpu in (clock for clock in clocks if clock.kind == "gpu"):
            host = Clock("worker", gpu.worker)
            low_ns, high_ns = -self._least[gpu, host] - slack_ns, self._least[host, gpu] + slack_ns
            # Behind a busy GPU no run begins soon after its submission, but fences stay prompt.
            self._set(gpu, low_ns + slack_ns, low_ns, high_ns)
        # Steps send nothing back from the client, so its quickest delivery counts as instant.
        if CLIENT in clocks:
            self.offsets_ns[CLIENT] = self._least[SCHEDULER, CLIENT]

    def _most_ahead(self, hosts: Sequence[Clock], slack_ns: int) -> _Lags:
        """For each pair, how far the second can be ahead of the first. Floyd-Warshall."""
        most = {
            pair: self._least.get(pair, _UNBOUNDED) + slack_ns if pair[0] != pair[1] else 0
            for pair in product(hosts, hosts)
        }
        for via, first, second in product(hosts, repeat=3):
            if first != second:
                most[first, second] = min(most[first, second], most[first, via] + most[via, second])
        return most

    def _set(self, clock: Clock, offset_ns: int, low_ns: int, high_ns: int) -> None:
        self.offsets_ns[clock] = offset_ns
        self.uncertainties_ns[clock] = max(abs(offset_ns - low_ns), abs(high_ns - offset_ns))
        if high_ns < low_ns:
            self._jumped.add(clock)
