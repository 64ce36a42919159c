"""One signature per runnable op: its operands, parameters, shape rule and cost rule."""

import math
from collections.abc import Mapping, Sequence

from lahar.protocol.errors import GraphError
from lahar.protocol.graph.buffers import Buffer, BufferKind, Extents, Shape
from lahar.protocol.graph.cache_signatures import CACHE_SIGNATURES, extents_read
from lahar.protocol.graph.drafter import DRAFTER_SIGNATURES
from lahar.protocol.graph.expert_signatures import EXPERT_SIGNATURES
from lahar.protocol.graph.general_signatures import GENERAL_SIGNATURES
from lahar.protocol.graph.nodes import Node, OpCost, OpType
from lahar.protocol.graph.recurrent_signatures import RECURRENT_SIGNATURES
from lahar.protocol.graph.rules import (
    F32,
    I32,
    MATRIX,
    Params,
    Signature,
    flops,
    is_in_range,
    is_one_of,
    is_per_token,
    require,
)
from lahar.protocol.graph.tensor_types import TensorType

MAX_TOP_LOGPROBS = 20
_MIN_CAP = 1e-6


def _same(_: Params, x: Buffer) -> Shape:
    return x.shape


def _rowwise(_: Params, x: Buffer) -> Shape:
    require(isinstance(x.shape[-1], int), f"{x} needs a fixed last dimension")
    return x.shape


def _softmax(params: Params, x: Buffer) -> Shape:
    return x.shape if x.dimensions else _rowwise(params, x)


def _elementwise(_: Params, a: Buffer, b: Buffer) -> Shape:
    fits = b.shape in (a.shape, a.shape[-1:], (1,))
    require(fits, f"{b} must have the shape of {a} or of one of its rows, or be one number")
    return a.shape


def _sigmoid_mul(params: Params, gate: Buffer, x: Buffer) -> Shape:
    if gate.shape == (*x.shape[:-1], 1) and isinstance(x.shape[-1], int):
        return x.shape
    return _elementwise(params, gate, x)


def _is_matrix(buffer: Buffer) -> None:
    require(
        len(buffer.shape) == 2 and not (buffer.axis or buffer.dimensions),
        f"{buffer} must be a fixed-size matrix",
    )


def _matmul(params: Params, x: Buffer, matrix: Buffer) -> Shape:
    _is_matrix(matrix)
    require(x.shape[-1] == matrix.width, f"rows of {x} and {matrix} must be equally long")
    return (*x.shape[:-1], matrix.shape[0])


def _head_matmul(_: Params, x: Buffer, stack: Buffer) -> Shape:
    is_per_token(x)
    fits = stack.kind is BufferKind.WEIGHT and len(stack.shape) == 3
    require(fits, f"{stack} must be a weight shaped (heads, rows, columns)")
    heads, rows, columns = stack.sized({})
    fits = x.width % heads == 0 and x.width >= heads * columns
    require(fits, f"rows of {x} must hold {heads} heads of at least {columns}")
    return ("tokens", x.width + heads * (rows - columns))


def _embed(params: Params, ids: Buffer, table: Buffer) -> Shape:
    _is_matrix(table)
    is_in_range(params, "scale")
    return (*ids.shape, table.width)


def _holds_heads(x: Buffer, head_dim: int, at_least: int) -> bool:
    return head_dim >= at_least and x.width % head_dim == 0


def _norm(params: Params, x: Buffer, gain: Buffer) -> Shape:
    head_dim = int(params["head_dim"]) or gain.width
    fits = gain.shape == (gain.width,) and _holds_heads(x, head_dim, gain.width)
    require(fits, f"{gain} must be as long as a row of {x}, or fit in each of its heads")
    is_in_range(params, "eps", 0)
    return _rowwise(params, x)


def _rope(params: Params, x: Buffer, frequencies: Buffer) -> Shape:
    is_per_token(x)
    is_one_of(params, "style", "halves", "pairs")
    is_in_range(params, "scale")
    turned, offset = 2 * frequencies.width, int(params["offset"])
    head_dim = int(params["head_dim"]) or turned
    require(offset >= 0 and offset % 2 == head_dim % 2 == 0, "head_dim and offset must be even")
    fits = frequencies.shape == (frequencies.width,) and _holds_heads(x, head_dim, offset + turned)
    require(fits, f"{frequencies} must have one entry for each pair that turns in a head of {x}")
    return x.shape


def _soft_cap(params: Params, x: Buffer) -> Shape:
    is_in_range(params, "cap", _MIN_CAP)
    return x.shape


def _slice(params: Params, x: Buffer) -> Shape:
    start, count = int(params["start"]), int(params["count"])
    fits = 0 <= start < start + count <= x.width
    require(fits, f"start and count must name some columns of {x}")
    return (*_rowwise(params, x)[:-1], count)


def _select_rows(_: Params, x: Buffer) -> Shape:
    is_per_token(x)
    return ("sampled", x.width)


def _sample(_: Params, logits: Buffer) -> Shape:
    fits = len(logits.shape) == 2 and logits.axis == "sampled"
    require(fits, f"{logits} must be shaped ('sampled', vocabulary); see select_rows")
    return ("sampled",)


def _top_logprobs(params: Params, logits: Buffer, chosen: Buffer) -> Shape:
    require(chosen.shape == _sample(params, logits), f"{chosen} must be shaped ('sampled',)")
    count = int(params["count"])
    require(
        0 <= count <= min(MAX_TOP_LOGPROBS, logits.width),
        f"count is from 0 to {MAX_TOP_LOGPROBS}, and within a row",
    )
    require(logits.width <= 2**24, "ids above 2^24 are not exact in f32")
    return ("sampled", 1 + count, 2)


_MATMUL = Signature({"x": F32, "matrix": MATRIX}, _matmul, lambda _, x, w: 2 * w.rows({}))
_UNKNOWN_WORK = Signature({}, _same, flops(0))
_GATED = {"gate": F32, "x": F32}

SIGNATURES: Mapping[OpType, Signature] = {
    OpType.MATMUL: _MATMUL,
    OpType.DMMV: _MATMUL,
    OpType.HEAD_MATMUL: Signature(
        {"x": F32, "stack": MATRIX}, _head_matmul, lambda _, x, stack: 2 * stack.shape[1]
    ),
    OpType.EMBED: Signature({"ids": I32, "table": MATRIX}, _embed, flops(0), {"scale": 1.0}),
    OpType.RMS_NORM_MUL: Signature(
        {"x": F32, "gain": F32}, _norm, flops(5), {"eps": 1e-5, "head_dim": 0}
    ),
    OpType.SWIGLU: Signature(_GATED, _elementwise, flops(6)),
    OpType.GEGLU: Signature(_GATED, _elementwise, flops(10)),
    OpType.SIGMOID_MUL: Signature(_GATED, _sigmoid_mul, flops(5)),
    OpType.ADD: Signature({"a": F32, "b": F32}, _elementwise, flops(1)),
    OpType.MUL: Signature({"a": F32, "b": F32}, _elementwise, flops(1)),
    OpType.SOFT_CAP: Signature({"x": F32}, _soft_cap, flops(5), {"cap": 1.0}),
    OpType.SLICE: Signature({"x": F32}, _slice, flops(0), {"start": 0, "count": 0}),
    OpType.COPY: Signature({"x": F32 | I32}, _same, flops(0), result_type=None),
    OpType.SOFTMAX: Signature({"x": F32}, _softmax, flops(5)),
    OpType.ROPE: Signature(
        {"x": F32, "frequencies": F32},
        _rope,
        flops(3),
        {"style": "halves", "head_dim": 0, "offset": 0, "scale": 1.0},
    ),
    **CACHE_SIGNATURES,
    **EXPERT_SIGNATURES,
    **RECURRENT_SIGNATURES,
    **DRAFTER_SIGNATURES,
    **GENERAL_SIGNATURES,
    OpType.SELECT_ROWS: Signature({"x": F32}, _select_rows, flops(0)),
    OpType.SAMPLE: Signature({"logits": F32}, _sample, flops(1), result_type=TensorType.I32),
    OpType.TOP_LOGPROBS: Signature(
        {"logits": F32, "chosen": I32}, _top_logprobs, flops(5), {"count": 0}
    ),
}


def params_of(node: Node) -> Params:
    return {**SIGNATURES[node.op].defaults, **node.params}


def infer_result(node: Node, operands: Sequence[Buffer]) -> tuple[TensorType, Shape]:
    """The type and shape that `node` produces. Raises `GraphError` if it cannot run."""
    try:
        require(node.op in SIGNATURES, "this op can be analysed, but no worker runs it")
        signature = SIGNATURES[node.op]
        _check_operands(signature, operands)
        _check_params(signature, node.params)
        shape = signature.shape(params_of(node), *operands)
    except GraphError as error:
        raise GraphError(f"{node}: {error}") from None
    type = signature.result_type or operands[0].type
    return type if isinstance(type, TensorType) else type(params_of(node), *operands), shape


def _check_operands(signature: Signature, operands: Sequence[Buffer]) -> None:
    roles = list(signature.operands)
    required = len(roles) - signature.optional
    counts = range(required, len(roles) + 1) if signature.is_variadic else (required, len(roles))
    if len(operands) not in counts:
        optional = f"[, {', '.join(roles[required:])}]" if signature.optional else ""
        takes = ", ".join(roles[:required]) + optional
        raise GraphError(f"takes ({takes}), not {len(operands)} inputs")
    for (role, types), operand in zip(signature.operands.items(), operands, strict=False):
        if operand.type not in types:
            raise GraphError(f"{role} must be {' or '.join(sorted(types))}, not {operand}")


def _check_params(signature: Signature, params: Params) -> None:
    for name, value in params.items():
        known = ", ".join(signature.defaults) or "none"
        require(name in signature.defaults, f"unknown parameter {name!r}; it takes: {known}")
        kind = type(signature.defaults[name])
        fits = isinstance(value, int | float) if kind is float else isinstance(value, kind)
        require(fits, f"{name} must be of type {kind.__name__}")


def infer_cost(node: Node, operands: Sequence[Buffer], result: Buffer, extents: Extents) -> OpCost:
    """The cost of a well-formed node, where `extents["slots"]` is the KV depth."""
    extents = extents_read(node, operands, extents)
    signature = _UNKNOWN_WORK if node.op is OpType.CUSTOM else SIGNATURES[node.op]
    touched = [operand.nbytes(extents) for operand in operands]
    written = result.nbytes(extents)
    if node.op is OpType.EMBED:
        touched[1] = result.rows(extents) * operands[1].row_bytes
    elif node.op in (OpType.MOE_GATE, OpType.MOE_GATHER):
        experts, routes = int(operands[2].shape[0]), operands[1].rows(extents)
        touched[2:] = [size // experts * min(experts, routes) for size in touched[2:]]
    elif node.op in (OpType.SLICE, OpType.STRIDED_SLICE, OpType.GATHER):
        touched[0] = written
    elif node.op is OpType.RESHAPE:
        touched[0] = written = 0
    elif node.op is OpType.FLASH_ATTN and node.params.get("value_dim"):
        touched[2] *= node.inputs[1] != node.inputs[2]
    elif node.op in RECURRENT_SIGNATURES:
        written += sum(x.nbytes(extents) for x in operands if x.is_recurrent)
    elif signature.updates is not None:
        touched[signature.updates] = 0
        written = extents["tokens"] * result.row_bytes
    weights = sum(
        size for size, x in zip(touched, operands, strict=True) if x.kind is BufferKind.WEIGHT
    )
    if signature.work:
        work = signature.work(node.params, *(x.sized(extents) for x in (result, *operands)))
    else:
        elements = math.prod(operands[0].sized(extents))
        work = elements * signature.flops_per_element(extents["slots"], *operands)
    return OpCost.model_construct(
        read_bytes=sum(touched) - weights,
        write_bytes=written,
        weight_bytes=weights,
        flops=work,
    )
