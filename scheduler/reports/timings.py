"""A client's timing events: their summary, and the folder that `--out` names."""

import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from rich.console import Console
from rich.text import Text

from lahar.protocol.graph import Graph
from lahar.protocol.graph.text import printable
from lahar.protocol.paths import expanded
from lahar.protocol.timing import StepTimed, TimingEvent
from lahar.scheduler.reports.measurements import Measurements
from lahar.scheduler.reports.runs import LOG, PAGE, begin_folder, write_reports
from lahar.scheduler.reports.terminal import summary
from lahar.scheduler.reports.timing_log import TimingLog
from lahar.scheduler.reports.units import counted

# Summing shares a thread with a local scheduler, so a run of ordinary length leaves it to the end.
_MAX_UNSUMMED = 8192
_FLUSH_SECONDS = 0.2


class Timings:
    """Sums a program's timing events, and keeps them in a folder if there is one."""

    def __init__(self, folder: Path | None) -> None:
        self._measurements = Measurements()
        self._folder = folder
        self.graph = Graph()
        self._log: TimingLog | None = None
        self._unread: tuple[StepTimed, int] | None = None
        self._unsummed: deque[TimingEvent] = deque()
        self._flushed = -math.inf

    @property
    def measurements(self) -> Measurements:
        self._release()
        while self._unsummed:
            self._measurements.add(self._unsummed.popleft())
        return self._measurements

    @contextmanager
    def collecting(self, graph: Graph) -> Iterator[None]:
        """A run that is cut short still gets its reports. One that never loads keeps the old."""
        self.graph = graph
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
        try:
            yield
        finally:
            self._release()
            if self._folder and self._log:
                self._log.close()
                if self._log.dropped:
                    lost = counted(self._log.dropped, "event")
                    print(f"lahar: the disk did not take {lost} of {LOG}", file=sys.stderr)
                write_reports(self._folder, graph, self.measurements)

    def add(self, event: TimingEvent) -> None:
        arrived_ns = time.perf_counter_ns()
        self._release()
        if isinstance(event, StepTimed):
            self._unread = event, arrived_ns
        else:
            self._keep(event)

    def result_read(self) -> None:
        """Marks when the last step's result was read. Otherwise its event's arrival stands in."""
        self._release(time.perf_counter_ns())

    def print_summary(self) -> None:
        console = Console(stderr=True)
        console.print("", summary(self.graph, self.measurements))
        if self._folder:
            note = f"The full report is {printable(str(self._folder / PAGE))}"
            console.print(Text(note), soft_wrap=True)

    def _release(self, read_ns: int | None = None) -> None:
        if self._unread:
            (step, arrived_ns), self._unread = self._unread, None
            self._keep(step.model_copy(update={"delivered_ns": read_ns or arrived_ns}))

    def _keep(self, event: TimingEvent) -> None:
        self._unsummed.append(event)
        if len(self._unsummed) > _MAX_UNSUMMED:
            self._measurements.add(self._unsummed.popleft())
        if not self._folder:
            return
        if not self._log:
            begin_folder(self._folder, self.graph)
            self._log = TimingLog(self._folder / LOG)
        self._log.write(event)
        if (now := time.perf_counter()) - self._flushed > _FLUSH_SECONDS:
            self._flushed = now
            self._log.flush()


@contextmanager
def timing_report(
    graph: Graph, folder: str | PathLike[str]
) -> Iterator[Callable[[TimingEvent], None]]:
    """Yields an `on_timing` for one program of the graph. Fills the folder as `--out` does."""
    timings = Timings(expanded(Path(folder)))
    with timings.collecting(graph):
        yield timings.add
