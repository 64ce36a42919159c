"""Opens an ONNX file within limits, and puts its nodes in order."""

from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from lahar.protocol.errors import GraphError
from lahar.protocol.values import Array

MAX_FILE_BYTES = 2**31
MAX_NODES = 50_000
OLDEST_OPSET = 7


def read_model(path: Path) -> onnx.ModelProto:
    try:
        if not path.is_file():
            raise GraphError(f"there is no file at {path}")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise GraphError(f"{path} is larger than the 2 GiB limit on ONNX files")
        model = onnx.load(path, "protobuf", load_external_data=False)
    except OSError as error:
        raise GraphError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        raise GraphError(f"{path} is not an ONNX file, or is cut short") from None
    if not (model.graph.output and opset_of(model)):
        raise GraphError(f"{path} is not an ONNX file, or is cut short")
    if len(model.graph.node) > MAX_NODES:
        raise GraphError(f"{path} has more than {MAX_NODES:,} nodes")
    if opset_of(model) < OLDEST_OPSET:
        raise GraphError(
            f"{path} has opset {opset_of(model)}; export it with {OLDEST_OPSET} or later"
        )
    return model


def opset_of(model: onnx.ModelProto) -> int:
    return next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)


def array_of(tensor: onnx.TensorProto, path: Path) -> Array:
    """External data must be beside the file. The hub's cache links both into one other folder."""
    try:
        if not external_data_helper.uses_external_data(tensor):
            return numpy_helper.to_array(tensor)
        place = external_data_helper.ExternalDataInfo(tensor)
        source, named = (path.parent / place.location).resolve(), Path(place.location)
        homes = path.parent.resolve(), path.resolve().parent
        if named.is_absolute() or ".." in named.parts or not any(map(source.is_relative_to, homes)):
            raise ValueError(f"its data is at {place.location[:200]!r}, outside the file's folder")
        if (
            not source.is_file()
            or (place.offset or 0) + (place.length or 0) > source.stat().st_size
        ):
            raise ValueError(f"{path.parent / named} is missing, or is cut short")
        with source.open("rb") as file:
            file.seek(place.offset or 0)
            data = file.read(place.length or -1)
        return numpy_helper.to_array(
            onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        )
    except (ValueError, TypeError, KeyError, OSError) as error:
        raise GraphError(f"cannot read the tensor {tensor.name[:100]!r}: {error}") from None


def needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Those that lead to an output, in the file's order as far as they can run in it."""
    nodes = list(graph.node)
    maker = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    before: dict[int, set[int]] = {}
    unvisited = [maker[output.name] for output in graph.output if output.name in maker]
    while unvisited:
        if (at := unvisited.pop()) not in before:
            before[at] = {maker[name] for name in nodes[at].input if name in maker}
            unvisited += before[at]
    sorter = TopologicalSorter(before)
    try:
        sorter.prepare()
    except CycleError as error:
        node = nodes[error.args[1][0]]
        raise GraphError(
            f"the graph has a cycle, through {(node.name or node.op_type)[:100]!r}"
        ) from None
    ready: list[int] = []
    ordered = []
    while sorter:
        for at in sorter.get_ready():
            heappush(ready, at)
        ordered.append(nodes[at := heappop(ready)])
        sorter.done(at)
    return ordered
