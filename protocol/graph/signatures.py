"""One signature per runnable op: its operands, parameters, shape rule and cost rule."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from lahar.protocol.errors import GraphError
from lahar.protocol.graph.buffers import Buffer, BufferKind, Extents, Shape, TensorType
from lahar.protocol.graph.nodes import Node, OpCost, OpType, Param

MAX_HEAD_DIM = 256
MAX_TOP_LOGPROBS = 20
_MAX_F32 = 3.4e38

Params: TypeAlias = Mapping[str, Param]

_F32 = frozenset({TensorType.F32})
_I32 = frozenset({TensorType.I32})
_CACHE = frozenset({TensorType.F16})
_MATRIX = frozenset(TensorType) - _I32


@dataclass(frozen=True)
class Signature:
    operands: Mapping[str, frozenset[TensorType]]
    shape: Callable[..., Shape]
    """Takes the parameters and the operands. Raises `GraphError` if they do not fit."""
    flops_per_element: Callable[..., int]
    """Work per element of the first operand, given the KV depth and the operands."""
    defaults: Params = field(default_factory=dict)
    result_type: TensorType | None = TensorType.F32
    """None means the first operand's."""
    updates: int | None = None
    """The operand that the op changes in place, and that is also its result."""


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise GraphError(complaint)


def _same(_: Params, x: Buffer) -> Shape:
    return x.shape


def _rowwise(_: Params, x: Buffer) -> Shape:
    _require(isinstance(x.shape[-1], int), f"{x} needs a fixed last dimension")
    return x.shape


def _elementwise(_: Params, a: Buffer, b: Buffer) -> Shape:
    fits = b.shape in (a.shape, a.shape[-1:])
    _require(fits, f"{b} must have the shape of {a}, or of one of its rows")
    return a.shape


def _is_matrix(buffer: Buffer) -> None:
    _require(len(buffer.shape) == 2 and not buffer.axis, f"{buffer} must be a fixed-size matrix")


def _matmul(params: Params, x: Buffer, matrix: Buffer) -> Shape:
    _is_matrix(matrix)
    _require(x.shape[-1] == matrix.width, f"rows of {x} and {matrix} must be equally long")
    return (*x.shape[:-1], matrix.shape[0])


def _embed(_: Params, ids: Buffer, table: Buffer) -> Shape:
    _is_matrix(table)
    return (*ids.shape, table.width)


def _norm(params: Params, x: Buffer, gain: Buffer) -> Shape:
    _require(gain.shape == (x.width,), f"{gain} must be as long as a row of {x}")
    eps = params["eps"]
    fits = not isinstance(eps, str) and 0 <= eps <= _MAX_F32
    _require(fits, "eps cannot be negative, or too large for f32")
    return _rowwise(params, x)


def _is_per_token(x: Buffer) -> None:
    _require(len(x.shape) == 2 and x.axis == "tokens", f"{x} must be shaped ('tokens', width)")


def _rope(params: Params, x: Buffer, frequencies: Buffer) -> Shape:
    _is_per_token(x)
    _require(params["style"] in ("halves", "pairs"), "style is 'halves' or 'pairs'")
    fits = frequencies.shape == (frequencies.width,) and x.width % (2 * frequencies.width) == 0
    _require(fits, f"{frequencies} must have one entry for each pair in a head of {x}")
    return x.shape


def _is_cache(cache: Buffer) -> None:
    _require(cache.kind is BufferKind.STATE, f"{cache} must be state")
    _require(cache.width % 8 == 0, f"rows of {cache} must be multiples of 8 long")


def _cache_write(_: Params, x: Buffer, cache: Buffer) -> Shape:
    _is_per_token(x)
    _is_cache(cache)
    _require(x.width == cache.width, f"rows of {x} and {cache} must be equally long")
    return cache.shape


def _attention(params: Params, queries: Buffer, keys: Buffer, values: Buffer) -> Shape:
    _is_per_token(queries)
    _is_cache(keys)
    _is_cache(values)
    head_dim = int(params["head_dim"])
    _require(
        0 < head_dim <= MAX_HEAD_DIM and head_dim % 8 == 0,
        f"head_dim must be a multiple of 8, at most {MAX_HEAD_DIM}",
    )
    _require(keys.shape == values.shape, f"{keys} and {values} must have one shape")
    _require(keys.width % head_dim == 0, f"rows of {keys} must hold whole heads of {head_dim}")
    _require(queries.width % keys.width == 0, f"{queries} must have whole groups of query heads")
    return queries.shape


def _select_rows(_: Params, x: Buffer) -> Shape:
    _is_per_token(x)
    return ("sampled", x.width)


def _sample(_: Params, logits: Buffer) -> Shape:
    fits = len(logits.shape) == 2 and logits.axis == "sampled"
    _require(fits, f"{logits} must be shaped ('sampled', vocabulary); see select_rows")
    return ("sampled",)


def _top_logprobs(params: Params, logits: Buffer, chosen: Buffer) -> Shape:
    _require(chosen.shape == _sample(params, logits), f"{chosen} must be shaped ('sampled',)")
    count = int(params["count"])
    _require(
        0 <= count <= min(MAX_TOP_LOGPROBS, logits.width),
        f"count is from 0 to {MAX_TOP_LOGPROBS}, and within a row",
    )
    _require(logits.width <= 2**24, "ids above 2^24 are not exact in f32")
    return ("sampled", 1 + count, 2)


def _flops(count: int) -> Callable[..., int]:
    return lambda *_: count


_MATMUL = Signature({"x": _F32, "matrix": _MATRIX}, _matmul, lambda _, x, w: 2 * w.rows({}))
_GATED = {"gate": _F32, "x": _F32}

SIGNATURES: Mapping[OpType, Signature] = {
    OpType.MATMUL: _MATMUL,
    OpType.DMMV: _MATMUL,
    OpType.EMBED: Signature({"ids": _I32, "table": _MATRIX}, _embed, _flops(0)),
    OpType.RMS_NORM_MUL: Signature({"x": _F32, "gain": _F32}, _norm, _flops(5), {"eps": 1e-5}),
    OpType.SWIGLU: Signature(_GATED, _elementwise, _flops(6)),
    OpType.GEGLU: Signature(_GATED, _elementwise, _flops(10)),
    OpType.SIGMOID_MUL: Signature(_GATED, _elementwise, _flops(5)),
    OpType.ADD: Signature({"a": _F32, "b": _F32}, _elementwise, _flops(1)),
    OpType.COPY: Signature({"x": _F32 | _I32}, _same, _flops(0), result_type=None),
    OpType.SOFTMAX: Signature({"x": _F32}, _rowwise, _flops(5)),
    OpType.ROPE: Signature({"x": _F32, "frequencies": _F32}, _rope, _flops(3), {"style": "halves"}),
    OpType.KV_CACHE_WRITE: Signature(
        {"x": _F32, "cache": _CACHE}, _cache_write, _flops(0), result_type=TensorType.F16, updates=1
    ),
    OpType.FLASH_ATTN: Signature(
        {"queries": _F32, "keys": _CACHE, "values": _CACHE},
        _attention,
        lambda depth, *_: 4 * depth,
        {"head_dim": 0},
    ),
    OpType.SELECT_ROWS: Signature({"x": _F32}, _select_rows, _flops(0)),
    OpType.SAMPLE: Signature({"logits": _F32}, _sample, _flops(1), result_type=TensorType.I32),
    OpType.TOP_LOGPROBS: Signature(
        {"logits": _F32, "chosen": _I32}, _top_logprobs, _flops(5), {"count": 0}
    ),
}


def params_of(node: Node) -> Params:
    return {**SIGNATURES[node.op].defaults, **node.params}


def infer_result(node: Node, operands: Sequence[Buffer]) -> tuple[TensorType, Shape]:
    """The type and shape that `node` produces. Raises `GraphError` if it cannot run."""
    try:
        _require(node.op in SIGNATURES, "this op can be analysed, but no worker runs it")
        signature = SIGNATURES[node.op]
        _check_operands(signature, operands)
        _check_params(signature, node.params)
        shape = signature.shape(params_of(node), *operands)
    except GraphError as error:
        raise GraphError(f"{node}: {error}") from None
    return signature.result_type or operands[0].type, shape


def _check_operands(signature: Signature, operands: Sequence[Buffer]) -> None:
    if len(operands) != len(signature.operands):
        raise GraphError(f"takes ({', '.join(signature.operands)}), not {len(operands)} inputs")
    for (role, types), operand in zip(signature.operands.items(), operands, strict=True):
        if operand.type not in types:
            raise GraphError(f"{role} must be {' or '.join(sorted(types))}, not {operand}")


def _check_params(signature: Signature, params: Params) -> None:
    for name, value in params.items():
        known = ", ".join(signature.defaults) or "none"
        _require(name in signature.defaults, f"unknown parameter {name!r}; it takes: {known}")
        kind = type(signature.defaults[name])
        fits = isinstance(value, int | float) if kind is float else isinstance(value, kind)
        _require(fits, f"{name} must be of type {kind.__name__}")


def infer_cost(node: Node, operands: Sequence[Buffer], result: Buffer, extents: Extents) -> OpCost:
    """The cost of a well-formed node, where `extents["slots"]` is the KV depth."""
    signature = SIGNATURES[node.op]
    touched = [operand.nbytes(extents) for operand in operands]
    written = result.nbytes(extents)
    if node.op is OpType.EMBED:
        touched[1] = result.rows(extents) * operands[1].row_bytes
    elif signature.updates is not None:
        touched[signature.updates] = 0
        written = extents["tokens"] * result.row_bytes
    weights = sum(
        size for size, x in zip(touched, operands, strict=True) if x.kind is BufferKind.WEIGHT
    )
    elements = math.prod(operands[0].sized(extents))
    return OpCost.model_construct(
        read_bytes=sum(touched) - weights,
        write_bytes=written,
        weight_bytes=weights,
        flops=elements * signature.flops_per_element(extents["slots"], *operands),
    )
