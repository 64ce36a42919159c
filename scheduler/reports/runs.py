"""A run's folder: what is written to it, and how it is read again."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from pydantic import BaseModel, ValidationError

from lahar.protocol.errors import GraphError, LaharError, explain
from lahar.protocol.graph import Graph, OpType, document, dot_text
from lahar.protocol.graph.text import json_text
from lahar.protocol.timing import Placed, StepTimed
from lahar.scheduler.reports.measured import Measured
from lahar.scheduler.reports.measurements import Measurements
from lahar.scheduler.reports.page_data import report_page
from lahar.scheduler.reports.reading import read_graph
from lahar.scheduler.reports.report import analyze_as_run, measure, report_of
from lahar.scheduler.reports.timing_log import read_timing_log, steps_by_program
from lahar.scheduler.reports.trace import trace_of

LOG, GRAPH = "timing.jsonl", "timing.graph.json"
REPORT, DOT, PAGE, TRACE = "report.json", "graph.dot", "report.html", "trace.json"

_STAND_IN = "node {}"
# Of a longer log, evenly spaced runs of steps are traced, and the last run is among them.
_MOST_TRACED, _TRACED_TOGETHER = 50_000, 512


@dataclass(frozen=True)
class LoggedRun:
    graph: Graph
    measurements: Measurements
    graph_file: Path | None


class _SavedReport(BaseModel):
    name: str
    measured: Measured


def begin_folder(folder: Path, graph: Graph) -> None:
    """Leaves what a report needs even after a crash, and no report of an earlier run."""
    with _writing_to(folder):
        for name in (REPORT, DOT, PAGE, TRACE):
            (folder / name).unlink(missing_ok=True)
        document.write_file(folder / GRAPH, graph.to_document(), {})


def write_reports(
    folder: str | PathLike[str], graph: Graph, measurements: Measurements, keep: Path | None = None
) -> None:
    """Makes the folder if need be. The file `keep` is not replaced."""
    analysis, measured = analyze_as_run(graph, measurements), measure(graph, measurements)
    files = {
        REPORT: json_text(report_of(analysis, measured)),
        DOT: dot_text(analysis),
        PAGE: report_page(graph, analysis, measurements, measured),
        TRACE: json.dumps(trace_of(graph, measurements), separators=(",", ":")),
    }
    with _writing_to(Path(folder)):
        for name, text in files.items():
            if not (keep and Path(folder, name).resolve() == keep.resolve()):
                Path(folder, name).write_text(text, encoding="utf-8")


def read_run(path: Path, graph_file: Path | None = None, program: int | None = None) -> LoggedRun:
    """From a run's folder or a log. Of several programs, it takes the last that ran a step."""
    log = path / LOG if path.is_dir() else path
    if not log.is_file():
        raise LaharError(f"there is no timing log at {log}; `--out DIR` writes one")
    if log.name == LOG and not graph_file:
        graph_file = next(filter(Path.is_file, map(log.with_name, (GRAPH, REPORT))), None)
    graph = read_graph(graph_file) if graph_file else None
    if graph and graph_file == log.with_name(REPORT) and _has_only_stand_ins(graph):
        # An earlier report of a log without a graph must not outlive the log's next model.
        graph = graph_file = None
    measurements = _read_program(log, program)
    return LoggedRun(fitted(graph, measurements), measurements, graph_file)


def read_measured(path: Path, graph_file: Path | None) -> tuple[str, Measured]:
    """A run's graph's name, and its times. A folder without a log gives those of its report."""
    if (path / REPORT).is_file() and not (path / LOG).exists():
        try:
            saved = _SavedReport.model_validate_json((path / REPORT).read_bytes())
        except ValidationError as error:
            raise LaharError(f"{path / REPORT} has no measured times: {explain(error)}") from None
        return saved.name, saved.measured
    run = read_run(path, graph_file)
    return run.graph.name, measure(run.graph, run.measurements)


def fitted(graph: Graph | None, measurements: Measurements) -> Graph:
    """Gives each node that ran, and that `graph` lacks, a stand-in without a cost.

    A served model has one node more than its saved graph, and a service's log has no graph.
    """
    placed = measurements.placed
    if graph and placed and graph.name != placed.graph:
        raise GraphError(f"the timings are of {placed.graph!r}, but the graph is {graph.name!r}")
    graph = graph or Graph(placed.graph[:256] or "graph" if placed else "graph")
    if (highest := measurements.highest_node) >= document.MAX_NODES:
        raise GraphError(f"the timings name node {highest:,}, which no graph can have")
    if highest >= graph.node_count():
        graph = graph.copy()
        for node in range(graph.node_count(), highest + 1):
            graph.add_node(OpType.COPY, _STAND_IN.format(node))
    return graph


def _has_only_stand_ins(graph: Graph) -> bool:
    return all(node.name == _STAND_IN.format(node.id) for node in graph.nodes)


def _read_program(log: Path, wanted: int | None) -> Measurements:
    counts = steps_by_program(log)
    wanted = next(reversed(counts), None) if wanted is None else wanted
    measurements, left = Measurements(wanted), counts.get(wanted or 0, 0)
    stride = -(-left // _MOST_TRACED) or 1
    for event in read_timing_log(log):
        if wanted not in (None, event.program):
            continue
        # A scheduler that restarts appends to its log, and numbers its programs afresh.
        if isinstance(event, Placed) and _is_of_another_graph(event, measurements.placed):
            measurements = Measurements(wanted)
        left -= isinstance(event, StepTimed)
        measurements.add(event, traces=left // _TRACED_TOGETHER % stride == 0)
    if not (measurements.placed or measurements.phases):
        raise LaharError(f"{log} has no events" + f" of program {wanted}" * (wanted is not None))
    return measurements


def _is_of_another_graph(first: Placed, second: Placed | None) -> bool:
    def identity(placed: Placed) -> tuple[str, int]:
        return placed.graph, sum(len(batch) for stage in placed.stages for batch in stage.batches)

    return second is not None and identity(first) != identity(second)


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise LaharError(f"cannot write reports to {folder}: {error.strerror}") from None
