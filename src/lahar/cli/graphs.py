"""`lahar graph` and `lahar analyze`."""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from pydantic import ValidationError
from rich.console import Console
from typer import Argument, Option

from lahar.cli import options
from lahar.models import Model
from lahar.protocol.errors import LaharError, explain
from lahar.protocol.graph import Graph, GraphAnalysis, HardwareInfo, dot_text
from lahar.scheduler.reports import analysis_summary, read_graph
from lahar.scheduler.reports.page_data import analysis_page


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    DOT = "dot"
    HTML = "html"


_WRITERS: dict[Format, Callable[[GraphAnalysis], str]] = {
    Format.JSON: GraphAnalysis.to_json,
    Format.DOT: dot_text,
    Format.HTML: analysis_page,
}


def imported(path: str | Path, pairs: list[str] | None) -> Graph | None:
    """The graph of an ONNX file, with the sizes that `--size` gave. None for any other file."""
    sizes = {}
    for pair in pairs or ():
        if not (found := re.fullmatch(r"(.+)=([1-9][0-9]{0,8})", pair)):
            raise LaharError(f"--size takes a name and a positive number, as batch=8, not {pair!r}")
        sizes[found[1]] = int(found[2])
    if Path(path).suffix.lower() == ".onnx":
        return Graph.from_onnx(path, sizes=sizes)
    if sizes:
        raise LaharError("--size applies only to an .onnx file")
    return None


def _what_if(metavar: str, help: str) -> object:
    return Option(metavar=metavar, min=0, help=help, show_default="the file's")


def graph(
    source: options.ModelSource,
    output: Annotated[Path, Option("-o", "--output", metavar="F", help="The file to write.")],
    context: Annotated[
        int | None,
        Option(metavar="N", min=1, help="The KV depth that analysis assumes.", show_default="2048"),
    ] = None,
    kv_cache: options.KvCache = None,
    sizes: options.Sizes = None,
) -> None:
    """Save a model's decode graph, without its weights, or an .onnx file's graph, with them."""
    saved = imported(source, sizes) or Model(source, kv_cache=kv_cache or "f16").graph
    if context:
        saved.set_assumed_decode_seq_len(context)
    saved.save(output)


def analyze(
    path: Annotated[
        Path,
        Argument(
            metavar="F", help="A saved graph, an .onnx file, a report.json, or a ZINC graph report."
        ),
    ],
    format: Annotated[Format, Option(help="What to print.")] = Format.TEXT,
    bandwidth: Annotated[float | None, _what_if("GB/S", "Assume this memory bandwidth.")] = None,
    compute_units: Annotated[int | None, _what_if("N", "Assume this many compute units.")] = None,
    wave_size: Annotated[int | None, _what_if("N", "Assume this many threads a wave.")] = None,
    sizes: options.Sizes = None,
) -> None:
    """Find a graph's critical path, hotspots and likely bottlenecks, without running it."""
    figures = {"bandwidth_gbps": bandwidth, "compute_units": compute_units, "wave_size": wave_size}
    given = {name: value for name, value in figures.items() if value is not None}
    with _without_collection():
        found = imported(path, sizes) or read_graph(path)
        try:
            found.set_hardware_context(HardwareInfo.model_validate(vars(found.hardware) | given))
        except ValidationError as error:
            raise LaharError(explain(error)) from None
        analysis = found.analyze()
        if format is Format.TEXT:
            Console().print(analysis_summary(analysis))
        else:
            print(_WRITERS[format](analysis), end="")


@contextmanager
def _without_collection() -> Iterator[None]:
    """A large graph is millions of objects without a cycle, and searching them takes seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
