"""Opens a graph from a saved graph or from a graph report, Lahar's or ZINC's."""

from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lahar.protocol.errors import GraphError, explain
from lahar.protocol.graph import ExecDomain, Graph, HardwareInfo, OpCost, OpType, document
from lahar.protocol.graph.findings import REPORT_FORMAT, REPORT_VERSION
from lahar.protocol.values import Count


class _Excerpt(BaseModel):
    """The keys that a report is rebuilt from. The rest are derived, and are ignored."""

    model_config = ConfigDict(extra="ignore", defer_build=True)


class _Format(_Excerpt):
    format: str = REPORT_FORMAT
    version: int = REPORT_VERSION


class _Node(_Excerpt):
    id: Count
    name: str
    op: OpType
    layer_index: Count | None = None
    domain: ExecDomain = ExecDomain.GPU_COMPUTE
    workgroups: tuple[Count, Count, Count] = (1, 1, 1)
    threads_per_workgroup: Count = 64
    read_bytes: Count = 0
    write_bytes: Count = 0
    weight_bytes: Count = 0
    flops: Count = 0
    requires_host_sync: bool = False
    note: str | None = None


class _Edge(_Excerpt):
    from_id: Count
    to_id: Count


class _Report(_Excerpt):
    name: str
    assumed_decode_seq_len: Count = 0
    hardware: HardwareInfo = HardwareInfo()
    nodes: Annotated[list[_Node], Field(max_length=document.MAX_NODES, fail_fast=True)]
    edges: Annotated[list[_Edge], Field(fail_fast=True)]


def read_graph(path: str | PathLike[str]) -> Graph:
    """A graph from a report has no buffers, so it can be analysed but not run."""
    file = Path(path)
    text = document.read_bounded(file)
    try:
        header = _Format.model_validate_json(text)
        if header.format == document.FORMAT:
            return Graph.from_document(*document.parse_file(file, text))
        if header.format != REPORT_FORMAT:
            raise _not_a_graph(file, f"its format is {header.format[:60]!r}")
        if header.version != REPORT_VERSION:
            raise GraphError(
                f"{file} has format version {header.version}; this Lahar reads {REPORT_VERSION}"
            )
        return Graph.from_document(_rebuild(file, _Report.model_validate_json(text)))
    except ValidationError as error:
        raise _not_a_graph(file, explain(error)) from None


def _rebuild(file: Path, report: _Report) -> document.GraphDocument:
    depends_on: dict[int, list[int]] = {node.id: [] for node in report.nodes}
    for edge in report.edges:
        if edge.to_id not in depends_on:
            raise _not_a_graph(file, f"an edge leads to the unknown node {edge.to_id}")
        depends_on[edge.to_id].append(edge.from_id)
    nodes = sorted(report.nodes, key=lambda node: node.id)
    return document.GraphDocument.model_validate(
        {
            "name": report.name,
            "assumed_decode_seq_len": report.assumed_decode_seq_len,
            "hardware": report.hardware,
            "nodes": [_node_fields(node) | {"depends_on": depends_on[node.id]} for node in nodes],
        }
    )


def _node_fields(node: _Node) -> dict[str, Any]:
    fields = dict(vars(node))
    fields["cost"] = {name: fields.pop(name) for name in OpCost.model_fields}
    # The rules treat an empty workgroup as one wave, as they do a single thread.
    fields["threads_per_workgroup"] = max(1, node.threads_per_workgroup)
    return fields


def _not_a_graph(file: Path, why: str) -> GraphError:
    return GraphError(f"{file} is neither a saved graph nor a graph report: {why}")
