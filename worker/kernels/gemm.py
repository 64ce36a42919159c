"""Batched matmul, convolution and pooling in f32, with the residual and activation that follow."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from lahar.protocol.graph import Node, OpType
from lahar.protocol.graph.general_signatures import FUNCTIONS, ON_FLOATS
from lahar.protocol.graph.signatures import params_of
from lahar.worker.kernels.dataflow import Dataflow
from lahar.worker.kernels.dispatch import Dispatch, Operand, Target, Temp, ceil_div, kernel, long_x
from lahar.worker.kernels.groups import Finished
from lahar.worker.kernels.simple import per_element
from lahar.worker.kernels.strided import IDENTITY
from lahar.worker.kernels.tables import bucket
from lahar.worker.vulkan.info import DeviceInfo

_FEWEST_FILTERS_FOR_TILES = 8
_DEPTH = 16
_FEWEST_STRIDES_A_SPLIT, _MOST_SPLITS = 2, 32
_WINDOW_FIELDS = (
    *("height", "width", "result_height", "result_width", "window_height", "window_width"),
    *("stride_y", "stride_x", "dilation_y", "dilation_x", "pad_y", "pad_x"),
)


@dataclass(frozen=True)
class Tiling:
    """See shaders/gemm.comp."""

    tile_x: int
    tile_y: int
    x_each: int
    y_each: int
    waves: int
    """The workgroups per compute unit that splitting the inner axis aims for."""

    @property
    def threads(self) -> int:
        return self.tile_x * self.tile_y // (self.x_each * self.y_each)

    def tiles(self, sizes: Mapping[str, int]) -> int:
        down, across = ceil_div(sizes["rows"], self.tile_y), ceil_div(sizes["columns"], self.tile_x)
        return sizes["batch"] * down * across

    def fits(self, device: DeviceInfo) -> bool:
        return (
            self.threads <= device.max_threads
            and 4 * _DEPTH * (self.tile_x + self.tile_y + 8) <= device.max_shared_bytes
            and 2 * self.x_each * self.y_each < device.registers
        )


TILINGS = (
    Tiling(64, 64, 4, 4, 2),
    Tiling(32, 32, 4, 4, 8),
    Tiling(128, 64, 8, 8, 2),
    Tiling(128, 128, 8, 8, 2),
)
_ON_SOFTWARE = Tiling(64, 64, 8, 8, 0)


class _Ending(NamedTuple):
    """See shaders/include/finishing.glsl."""

    bindings: dict[str, Operand]
    constants: dict[str, int]

    @classmethod
    def of(cls, group: Finished, target: Target) -> Self:
        bias, result = next(iter(group.nodes[0].inputs[2:]), None), group.nodes[-1].outputs[0]
        activation = FUNCTIONS.index(group.activation) if group.activation else IDENTITY
        return cls(
            target.operands({"bias": bias, "extra": group.extra, "result": result}),
            {"BIASED": bool(bias), "RESIDUAL": bool(group.extra), "ACTIVATION": activation},
        )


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
    ending = _Ending.of(group, target)
    shape, result = target.sized(x), target.sized(node.outputs[0])
    if node.op is OpType.BATCHED_MATMUL:
        batch = math.prod(target.sized(others[0])[:-2])
        push = dict.fromkeys(_WINDOW_FIELDS, 1) | {"batch": batch, "inner": shape[-1]}
        push |= {"rows": math.prod(shape[:-1]) // batch, "columns": result[-1]}
        push["positions"] = push["columns"]
        operands = target.operands({"a": x, "b": others[0]})
        yield from _tiled(
            node, target, operands, push, {"TRANSPOSED": params["transposed"]}, ending
        )
        return
    count, channels, *window = target.sized(others[0]) if others else (1, 1, *params["window"])
    groups, rank = params.get("groups", 1), len(window)
    sizes = (shape[2:], result[2:], window, params["strides"], params["dilations"])
    numbers = [n for each in sizes for n in _as_image(each, 1)] + _as_image(
        params["pads"][:rank], 0
    )
    push = dict(zip(_WINDOW_FIELDS, numbers, strict=True))
    if count // groups >= _FEWEST_FILTERS_FOR_TILES:
        positions, taps = math.prod(result[2:]), math.prod(window)
        push |= {"rows": count // groups, "columns": shape[0] * positions, "positions": positions}
        push |= {"inner": channels * taps, "batch": groups}
        constants = {"CONVOLVES": True, "WINDOW_WIDTH": window[-1], "TAPS": taps}
        operands = target.operands({"a": others[0], "b": x})
        yield from _tiled(node, target, operands, push, constants, ending)
        return
    push |= {"count": math.prod(result), "channels": channels}
    push |= {"group_filters": count // groups, "filter_count": count}
    kind = ("max", "mean", "conv").index(label := params.get("function", "conv"))
    bindings = target.operands({"x": x, "filters": next(iter(others), None)}) | ending.bindings
    yield per_element("sliding", target, bindings, push, ending.constants | {"KIND": kind}, label)


def _as_image(numbers: Sequence[int], first: int) -> list[int]:
    return [first, *numbers][-2:]


def _tiled(
    node: Node,
    target: Target,
    operands: dict[str, Operand],
    push: dict[str, int],
    constants: dict[str, int],
    ending: _Ending,
) -> Iterator[Dispatch]:
    # Rounded, so that steps of nearly one size share what the tuner found.
    sizes = {name: bucket(push[name]) for name in ("batch", "rows", "columns", "inner")}
    problem = " ".join([node.op, *(f"{name}={size}" for name, size in sizes.items())])
    way = target.choose(problem, _tilings(target, sizes))
    most = min(push["inner"] // (_DEPTH * _FEWEST_STRIDES_A_SPLIT), _MOST_SPLITS)
    splits = max(1, min(way.waves * target.compute_units // way.tiles(push), most))
    count = push["batch"] * push["rows"] * push["columns"]
    own = ending if splits == 1 else _Ending({"result": Temp(4 * splits * count)}, {})
    tile = {name.upper(): value for name, value in vars(way).items() if name != "waves"}
    yield Dispatch(
        kernel("gemm", way.threads, **tile, **constants, **own.constants),
        operands | own.bindings,
        long_x(way.tiles(push) * splits),
        push | {"splits": splits},
        node.op,
        problem,
    )
    if splits > 1:
        by_filter = {"run": push["positions"], "channels": push["batch"] * push["rows"]}
        biases = by_filter if node.op is OpType.CONV else {"run": 1, "channels": push["columns"]}
        bindings = ending.bindings | {"partials": own.bindings["result"]}
        push = biases | {"count": count, "splits": splits}
        finish = per_element("gemm_finish", target, bindings, push, ending.constants)
        yield replace(finish, problem=problem)


def _tilings(target: Target, sizes: Mapping[str, int]) -> list[Tiling]:
    """A large tile is tried only where there are enough results to fill several."""
    if target.device.kind == "software":
        return [_ON_SOFTWARE]
    return [
        way
        for way in TILINGS
        if way.fits(target.device) and (way.tile_x <= 64 or way.tiles(sizes) >= _MOST_SPLITS)
    ]
