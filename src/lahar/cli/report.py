"""`lahar report`."""

from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from lahar.cli import options
from lahar.protocol.errors import LaharError
from lahar.protocol.graph.text import json_text, printable
from lahar.scheduler.reports import build_report, read_run, summary, write_reports
from lahar.scheduler.reports.comparison import compare
from lahar.scheduler.reports.measured import Measured
from lahar.scheduler.reports.report import measure
from lahar.scheduler.reports.runs import PAGE, read_measured
from lahar.scheduler.reports.terminal import comparison_summary
from lahar.scheduler.reports.words import differences


def report(
    path: Annotated[
        Path, Argument(metavar="DIR", help="A folder from --out, or a scheduler's timing log.")
    ],
    against: Annotated[
        Path | None, Option(metavar="DIR", help="An earlier run: show what changed since it.")
    ] = None,
    graph: Annotated[
        Path | None, Option(metavar="F", help="The graph that ran, for a scheduler's log.")
    ] = None,
    program: Annotated[
        int | None,
        Option(metavar="N", min=0, help="One of a log's programs.", show_default="the last to run"),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where to write the reports.", show_default="the run's folder"),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Rebuild a run's reports from its timing log, or compare two runs."""
    if against and not out and program is None:
        _compare(read_measured(path, graph), path, against, graph, as_json)
        return
    run = read_run(path, graph, program)
    if against:
        _compare(
            (run.graph.name, measure(run.graph, run.measurements)), path, against, graph, as_json
        )
    elif as_json:
        print(json_text(build_report(run.graph, run.measurements)), end="")
    else:
        Console().print(summary(run.graph, run.measurements))
        out = out or (path if path.is_dir() else None)
    if out:
        write_reports(out, run.graph, run.measurements, keep=run.graph_file)
        note = f"The full report is {printable(str(out / PAGE))}"
        Console(stderr=True).print(note, markup=False, highlight=False, soft_wrap=True)


def _compare(
    later: tuple[str, Measured], path: Path, against: Path, graph: Path | None, as_json: bool
) -> None:
    earlier = read_measured(against, None if against.is_dir() else graph)
    names, (before, after) = (earlier[0], later[0]), (earlier[1], later[1])
    if not (comparison := compare(before, after)).phases:
        raise LaharError(f"{path} and {against} have no phase in common to compare")
    if as_json:
        print(json_text(comparison.model_dump(mode="json")), end="")
    else:
        Console().print(comparison_summary(comparison, differences(names, before, after)))
