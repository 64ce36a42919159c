"""Converters for ONNX's matrix products, convolutions, pools and norms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lahar.models.onnx.arithmetic import log_sum_exp
from lahar.models.onnx.calls import Call, Converter
from lahar.models.tensors import Value, Writer
from lahar.protocol.errors import GraphError
from lahar.protocol.graph.general_signatures import broadcast
from lahar.protocol.graph.sizes import Formula, Size, product


def _matmul(call: Call) -> Value:
    """A third input is a bias, which `merging` put there."""
    w, a, b = call.writer, call[0], call[1]
    rows, columns = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    a = w.expand(a, [*batch, *(rows or [1]), a.shape[-1]])
    b = w.reshape(b, [*b.shape, 1]) if not columns else b
    b = b if len(b.shape) == 2 else w.expand(b, [*batch, *b.shape[-2:]])
    return w.reshape(w.apply("batched_matmul", a, b, *call.given[2:]), [*batch, *rows, *columns])


def _gemm(call: Call) -> Value:
    w, alpha, beta = call.writer, call.get("alpha", 1), call.get("beta", 1)
    if len(call[0].shape) != 2 or len(call[1].shape) != 2:
        raise GraphError("only matrices are supported")
    a = w.transpose(call[0], (1, 0)) if call.get("transA") else call[0]
    transposed = call.get("transB", 0)
    bias, columns = call.optional(2), call[1].shape[1 - transposed]
    if bias is not None and alpha == beta == 1 and tuple(bias.shape) == (columns,):
        return w.apply("batched_matmul", a, call[1], bias, transposed=transposed)
    result = w.apply("batched_matmul", a, call[1], transposed=transposed)
    result = result if alpha == 1 else w.map("mul", result, alpha)
    return result if bias is None else w.map("add", result, w.map("mul", bias, beta))


def _sliding(call: Call, window: Sequence[Size]) -> tuple[dict[str, Any], list[Size]]:
    """Its parameters, and the padding that `ceil_mode` adds beyond them."""
    rank, mode = len(window), call.get("auto_pad", "NOTSET")
    if rank > 2:
        raise GraphError("three dimensions are not supported")
    strides, dilations = (tuple(call.get(name, [1] * rank)) for name in ("strides", "dilations"))
    pads = list[Size]((mode == "NOTSET" and call.get("pads")) or [0] * 2 * rank)
    beyond = list[Size]([0] * rank)
    for at, (size, stride) in enumerate(zip(call[0].shape[2:], strides, strict=True)):
        reach = (int(window[at]) - 1) * dilations[at] + 1
        if mode.startswith("SAME"):
            if isinstance(size, str) and reach < stride:
                raise GraphError(f"{mode} needs a fixed size where windows do not touch")
            total = (Formula.of(size) - 1) // stride * stride + reach - size
            total = Formula.of(0) if isinstance(total.size, int) and total.size < 0 else total
            pair = (total // 2).size, (total - total // 2).size
            pads[at], pads[rank + at] = pair[:: 1 if mode == "SAME_UPPER" else -1]
        elif call.get("ceil_mode") and mode == "NOTSET":
            # One more window is added, if it begins within the image.
            beyond[at] = max(0, min(stride - 1, reach - 1 - int(pads[rank + at])))
    return {"strides": strides, "dilations": dilations, "pads": tuple(pads)}, beyond


def _conv(call: Call) -> Value:
    sliding, _ = _sliding(call, call[1].shape[2:])
    return call.writer.apply("conv", *call.given, groups=call.get("group", 1), **sliding)


def _pool(call: Call) -> Value:
    w, x, window = call.writer, call[0], tuple(call.get("kernel_shape"))
    (sliding, beyond), rank = _sliding(call, window), len(window)
    before, after = sliding["pads"][:rank], sliding["pads"][rank:]
    if call.get("count_include_pad") and any(sliding["pads"]):
        x = w.apply("pad", x, np.zeros(1, np.float32), before=(0, 0, *before), after=(0, 0, *after))
        before = after = (0,) * rank
    after = [(Formula.of(own) + more).size for own, more in zip(after, beyond, strict=True)]
    function = "max" if call.op == "MaxPool" else "mean"
    return w.apply(
        "pool", x, function=function, window=window, **sliding | {"pads": (*before, *after)}
    )


def _global_pool(function: str, call: Call) -> Value:
    return call.writer.reduce(function, call[0], range(2, len(call[0].shape)))


def _by_channel(call: Call, vector: Value) -> Value:
    return call.writer.reshape(vector, [*vector.shape, *[1] * (len(call[0].shape) - 2)])


def _scaled(call: Call, x: Value) -> Value:
    w = call.writer
    return w.map("add", w.map("mul", x, _by_channel(call, call[1])), _by_channel(call, call[2]))


def _batch_norm(call: Call) -> Value:
    call.refuse_unless("training_mode", 0)
    w = call.writer
    spread = w.map("sqrt", w.map("add", _by_channel(call, call[4]), call.get("epsilon", 1e-5)))
    return _scaled(call, w.map("div", w.map("sub", call[0], _by_channel(call, call[3])), spread))


def _standardised(call: Call, x: Value, axes: Sequence[int]) -> Value:
    w = call.writer
    centred = w.map("sub", x, w.reduce("mean", x, axes))
    return _over_rms(w, centred, axes, call.get("epsilon", 1e-5))


def _over_rms(w: Writer, x: Value, axes: Sequence[int], eps: float) -> Value:
    squares = w.reduce("mean", w.map("mul", x, x), axes)
    return w.map("div", x, w.map("sqrt", w.map("add", squares, eps)))


def _layer_norm(call: Call) -> list[Value]:
    """Its further outputs are the mean and the inverse of the standard deviation."""
    if call.output_count == 1:
        return [_layer_normed(call)]
    w, axes = call.writer, range(call.axis(-1), len(call[0].shape))
    mean = w.reduce("mean", call[0], axes)
    centred = w.map("sub", call[0], mean)
    variance = w.reduce("mean", w.map("mul", centred, centred), axes)
    deviation = w.map("sqrt", w.map("add", variance, call.get("epsilon", 1e-5)))
    return [_layer_normed(call), mean, w.map("div", 1.0, deviation)][: call.output_count]


def _layer_normed(call: Call) -> Value:
    w, x, axis = call.writer, call[0], call.axis(-1)
    bias = np.zeros(1, np.float32) if call.optional(2) is None else call[2]
    inner = x.shape[axis:]
    if max(len(call[1].shape), len(bias.shape)) > len(inner):
        normed = _standardised(call, x, range(axis, len(x.shape)))
        return w.map("add", w.map("mul", normed, call[1]), bias)
    vectors = (w.reshape(w.expand(each, inner), [product(inner)]) for each in (call[1], bias))
    rows = w.reshape(x, [*x.shape[:axis], product(inner)])
    return w.reshape(w.apply("layer_norm", rows, *vectors, eps=call.get("epsilon", 1e-5)), x.shape)


def _group_norm(call: Call, groups: Size) -> Value:
    w, (batch, channels, *rest) = call.writer, call[0].shape
    each = product([(Formula.of(channels) // groups).size, *rest])
    normed = _standardised(call, w.reshape(call[0], [batch, groups, each]), [2])
    return _scaled(call, w.reshape(normed, call[0].shape))


def _rms_norm(call: Call) -> Value:
    w, axes = call.writer, range(call.axis(-1), len(call[0].shape))
    return w.map("mul", _over_rms(w, call[0], axes, call.get("epsilon", 1e-5)), call[1])


def _softmax(call: Call) -> Value:
    w, x = call.writer, call[0]
    axis = call.axis(-1 if call.opset >= 13 else 1)
    if call.opset < 13:
        x = w.reshape(x, [*x.shape[:axis], product(x.shape[axis:])])
    if call.op == "LogSoftmax":
        x = w.map("sub", x, w.reduce("max", x, [axis]))
        return w.reshape(w.map("sub", x, log_sum_exp(w, x, [axis])), call[0].shape)
    order = [*range(len(x.shape))]
    order[axis], order[-1] = order[-1], axis
    return w.reshape(w.transpose(w.apply("softmax", w.transpose(x, order)), order), call[0].shape)


LAYERS: Mapping[str, Converter] = {
    "AveragePool": _pool,
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda c: _global_pool("mean", c),
    "GlobalMaxPool": lambda c: _global_pool("max", c),
    "GroupNormalization": lambda c: _group_norm(c, c.get("num_groups")),
    "InstanceNormalization": lambda c: _group_norm(c, c[0].shape[1]),
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _softmax,
    "MatMul": _matmul,
    "MaxPool": _pool,
    "RMSNormalization": _rms_norm,
    "Softmax": _softmax,
}
