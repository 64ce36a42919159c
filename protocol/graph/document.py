"""A graph as plain data, for the wire and for files."""

import base64
import difflib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from lahar.protocol.errors import GraphError, explain
from lahar.protocol.graph.buffers import Buffer
from lahar.protocol.graph.nodes import CustomKernel, HardwareInfo, Node, OpCost
from lahar.protocol.paths import expanded
from lahar.protocol.values import Count, Frozen, Name, Positive

FORMAT = "lahar-graph"
VERSION = 1
MAX_NODES = 200_000
MAX_FILE_BYTES = 2**30
_CHUNK_BYTES = 2**20


class GraphDocument(Frozen):
    """Everything about a graph but the bytes of its weights."""

    name: Name
    assumed_decode_seq_len: Count = 0
    assumed_sizes: Annotated[dict[Name, Positive], Field(max_length=256)] | None = None
    hardware: HardwareInfo = HardwareInfo()
    buffers: Annotated[tuple[Buffer, ...], Field(max_length=4 * MAX_NODES)] = ()
    nodes: Annotated[tuple[Node, ...], Field(max_length=MAX_NODES)] = ()

    @model_validator(mode="after")
    def _references_resolve(self) -> Self:
        names = {buffer.name for buffer in self.buffers}
        if len(names) < len(self.buffers):
            raise ValueError("two buffers have one name")
        for index, node in enumerate(self.nodes):
            if node.id != index:
                raise ValueError(f"{node} is number {index} in the list, but has id {node.id}")
            if unknown := {*node.inputs, *node.outputs} - names:
                raise ValueError(f"{node} names the unknown buffer {min(unknown)!r}")
            if max(node.depends_on, default=0) >= len(self.nodes):
                raise ValueError(f"{node} depends on the unknown node {max(node.depends_on)}")
        return self


class _Header(BaseModel):
    format: Literal["lahar-graph"]
    version: int


class _File(Frozen):
    format: str
    version: int
    graph: GraphDocument
    inline_weights: dict[Name, str] = Field(default_factory=dict)


def write_file(path: Path, graph: GraphDocument, inline_weights: Mapping[str, bytes]) -> None:
    encoded = {name: base64.b64encode(data).decode() for name, data in inline_weights.items()}
    file = _File(format=FORMAT, version=VERSION, graph=graph, inline_weights=encoded)
    text = file.model_dump_json(indent=1, exclude_none=True).encode()
    if len(text) > MAX_FILE_BYTES:
        raise GraphError("a graph file holds at most 1 GiB; use stored_weight for large weights")
    expanded(path).write_bytes(text)


def read_bounded(path: Path) -> str:
    """The file's text. A pipe or a device has no size to check beforehand."""
    path, content = expanded(path), bytearray()
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            while size <= MAX_FILE_BYTES and (chunk := file.read(_CHUNK_BYTES)):
                content += chunk
                size = len(content)
    except OSError as error:
        raise GraphError(f"cannot read {path}: {error.strerror}") from None
    if size > MAX_FILE_BYTES:
        raise GraphError(f"{path} is larger than the 1 GiB limit on graph files")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise GraphError(f"{path} is not a valid Lahar graph: {error}") from None


def read_file(path: Path) -> tuple[GraphDocument, dict[str, bytes]]:
    return parse_file(path, read_bounded(path))


def parse_file(path: Path, text: str) -> tuple[GraphDocument, dict[str, bytes]]:
    """The graph and the inline weights in `text`, which was read from `path`."""
    try:
        if (version := _Header.model_validate_json(text).version) != VERSION:
            raise GraphError(f"{path} has format version {version}; this Lahar reads {VERSION}")
        file = _File.model_validate_json(text)
        inline = {name: base64.b64decode(data) for name, data in file.inline_weights.items()}
    except ValidationError as error:
        problem = _misspelling(error) or explain(error)
        raise GraphError(f"{path} is not a valid Lahar graph: {problem}") from None
    except ValueError:
        raise GraphError(f"{path} has an inline weight that is not base64") from None
    weights = {buffer.name: buffer for buffer in file.graph.buffers if buffer.sha256}
    for name, data in inline.items():
        if name not in weights or hashlib.sha256(data).hexdigest() != weights[name].sha256:
            raise GraphError(f"{path}: inline weight {name!r} does not match its sha256")
        if len(data) != weights[name].nbytes({}):
            raise GraphError(f"{path}: {len(data)} bytes do not fit the weight {weights[name]}")
    return file.graph, inline


def _misspelling(error: ValidationError) -> str | None:
    """Names an unknown key that is close to a known one, if the first few problems hold one."""
    sections: dict[str, type[Frozen]] = {
        "": _File,
        "graph": GraphDocument,
        "hardware": HardwareInfo,
        "buffers": Buffer,
        "nodes": Node,
        "cost": OpCost,
        "kernel": CustomKernel,
    }
    for problem in error.errors(include_url=False, include_input=False)[:20]:
        if problem["type"] == "extra_forbidden":
            *place, key = problem["loc"]
            section = next((part for part in reversed(place) if isinstance(part, str)), "")
            key = str(key)[:60]
            if close := difflib.get_close_matches(key.lower(), sections[section].model_fields):
                return f"{'.'.join(map(str, [*place, key]))} is unknown; did you mean {close[0]!r}?"
    return None
