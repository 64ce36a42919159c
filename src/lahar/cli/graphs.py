"""`lahar graph` and `lahar analyze`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from lahar.cli import options
from lahar.protocol.graph import dot_text
from lahar.scheduler.models import Model
from lahar.scheduler.reports import analysis_summary, read_graph


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    DOT = "dot"


def graph(
    source: options.ModelSource,
    output: Annotated[Path, Option("-o", "--output", metavar="F", help="The file to write.")],
    context: Annotated[
        int | None,
        Option(metavar="N", min=1, help="The KV depth that analysis assumes.", show_default="2048"),
    ] = None,
) -> None:
    """Save a model's decode graph. It names the weights by hash, and does not hold them."""
    saved = Model(source).graph
    if context:
        saved.set_assumed_decode_seq_len(context)
    saved.save(output)


def analyze(
    path: Annotated[
        Path, Argument(metavar="F", help="A saved graph, a report.json, or a ZINC graph report.")
    ],
    format: Annotated[Format, Option(help="What to print.")] = Format.TEXT,
) -> None:
    """Find a graph's critical path, hotspots and likely bottlenecks, without running it."""
    analysis = read_graph(path).analyze()
    if format is Format.TEXT:
        Console().print(analysis_summary(analysis))
    else:
        print(analysis.to_json() if format is Format.JSON else dot_text(analysis), end="")
