"""Batched matmul, convolution and pooling in f32, with the residual and activation that follow."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Node, OpType
from lahar.protocol.graph.general_signatures import FUNCTIONS, ON_FLOATS
from lahar.protocol.graph.signatures import params_of
from lahar.worker.kernels.dataflow import Dataflow
from lahar.worker.kernels.dispatch import Dispatch, Operand, Target, ceil_div, kernel, long_y
from lahar.worker.kernels.groups import Finished
from lahar.worker.kernels.simple import per_element
from lahar.worker.kernels.strided import IDENTITY
from lahar.worker.kernels.tables import bucket
from lahar.worker.vulkan.info import MAX_GROUPS_PER_AXIS

_FEWEST_FILTERS_FOR_TILES = 8
_DEPTH = 16
_WINDOW_FIELDS = (
    *("height", "width", "result_height", "result_width", "window_height", "window_width"),
    *("stride_y", "stride_x", "dilation_y", "dilation_x", "pad_y", "pad_x"),
)


@dataclass(frozen=True)
class Tiling:
    """See shaders/gemm.comp."""

    side: int
    each: int


def finished_at(node: Node, flow: Dataflow) -> Iterator[Finished]:
    """The longest match first."""
    if node.op not in (OpType.BATCHED_MATMUL, OpType.CONV, OpType.POOL):
        return
    found = [Finished([node])]
    after = flow.sole_reader(node, OpType.ELEMENTWISE)
    if after and params_of(after)["function"] == "add":
        extra = flow.other_operand(after, node)
        if extra.shape == flow.result(node).shape:
            found.append(Finished([node, after], extra.name))
            after = flow.sole_reader(after, OpType.ELEMENTWISE)
    if after and (function := params_of(after)["function"]) in ON_FLOATS:
        found.append(Finished([*found[-1].nodes, after], found[-1].extra, function))
    yield from reversed(found)


def lower_finished(group: Finished, target: Target) -> Iterator[Dispatch]:
    node, params = group.nodes[0], params_of(group.nodes[0])
    x, *others = node.inputs
    ending = target.operands(
        {
            "bias": next(iter(others[1:]), None),
            "extra": group.extra,
            "result": group.nodes[-1].outputs[0],
        }
    )
    constants = {
        "BIASED": "bias" in ending,
        "RESIDUAL": "extra" in ending,
        "ACTIVATION": FUNCTIONS.index(group.activation) if group.activation else IDENTITY,
    }
    shape, result = target.sized(x), target.sized(node.outputs[0])
    if node.op is OpType.BATCHED_MATMUL:
        batch = math.prod(target.sized(others[0])[:-2])
        push = dict.fromkeys(_WINDOW_FIELDS, 1) | {"batch": batch, "groups": 1, "inner": shape[-1]}
        push |= {"rows": math.prod(shape[:-1]) // batch, "columns": result[-1]}
        bindings = target.operands({"a": x, "b": others[0]}) | ending
        yield _tiled(node, target, bindings, push, constants | {"TRANSPOSED": params["transposed"]})
        return
    count, channels, *window = target.sized(others[0]) if others else (1, 1, *params["window"])
    groups, rank = params.get("groups", 1), len(window)
    sizes = (shape[2:], result[2:], window, params["strides"], params["dilations"])
    numbers = [n for each in sizes for n in _as_image(each, 1)] + _as_image(
        params["pads"][:rank], 0
    )
    push = dict(zip(_WINDOW_FIELDS, numbers, strict=True))
    if count // groups >= _FEWEST_FILTERS_FOR_TILES:
        push |= {"rows": count // groups, "columns": math.prod(result[2:]), "groups": groups}
        push |= {"inner": channels * math.prod(window), "batch": shape[0] * groups}
        bindings = target.operands({"a": others[0], "b": x}) | ending
        yield _tiled(node, target, bindings, push, constants | {"CONVOLVES": True})
        return
    push |= {"count": math.prod(result), "channels": channels}
    push |= {"group_filters": count // groups, "filter_count": count}
    kind = ("max", "mean", "conv").index(label := params.get("function", "conv"))
    bindings = target.operands({"x": x, "filters": next(iter(others), None)}) | ending
    yield per_element("sliding", target, bindings, push, constants | {"KIND": kind}, label)


def _as_image(numbers: Sequence[int], first: int) -> list[int]:
    return [first, *numbers][-2:]


def _tiled(
    node: Node,
    target: Target,
    bindings: dict[str, Operand],
    push: dict[str, int],
    constants: dict[str, int],
) -> Dispatch:
    # Rounded, so that steps of nearly one size share what the tuner found.
    sizes = " ".join(
        f"{name}={bucket(push[name])}" for name in ("batch", "rows", "columns", "inner")
    )
    tiling = target.choose(problem := f"{node.op} {sizes}", _tilings(target, push))
    tile = tiling.side * tiling.each
    if (across := ceil_div(push["columns"], tile)) > MAX_GROUPS_PER_AXIS:
        raise LaharError(
            f"{node} has more than {tile * MAX_GROUPS_PER_AXIS:,} columns or positions"
        )
    return Dispatch(
        kernel("gemm", tiling.side**2, SIDE=tiling.side, EACH=tiling.each, **constants),
        bindings,
        long_y(across, push["batch"] * ceil_div(push["rows"], tile)),
        push,
        node.op,
        problem,
    )


def _tilings(target: Target, push: dict[str, int]) -> list[Tiling]:
    device, results = target.device, push["batch"] * push["rows"] * push["columns"]
    if device.kind == "software":
        return [Tiling(8, 8)]
    return [
        tiling
        for tiling in (Tiling(16, 4), Tiling(16, 8), Tiling(16, 2), Tiling(8, 4))
        if tiling.side**2 <= device.max_threads
        and 8 * _DEPTH * ((tile := tiling.side * tiling.each) + 1) <= device.max_shared_bytes
        and (tile <= 32 or results >= tile * tile * target.compute_units // 2)
    ]
