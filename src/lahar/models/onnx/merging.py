"""Merges a batch norm into the convolution before it, and a bias into a matrix product."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx

from lahar.models.onnx.calls import Call
from lahar.models.tensors import Value


def merged(call: Call, reader: onnx.NodeProto, known: Mapping[str, Value]) -> Call | None:
    """One call for both, if the other operands of `reader`, the only one, are constant."""
    constants = [
        x for x in map(known.get, reader.input) if isinstance(x, np.ndarray) and x.dtype != object
    ]
    if len(constants) != len(reader.input) - 1 or len(reader.output) != 1:
        return None
    if (call.op, reader.op_type) == ("MatMul", "Add") and len(call[1].shape) == 2:
        fits = constants[0].shape == tuple(call[1].shape[1:])
        return replace(call, inputs=[*call.inputs, *constants]) if fits else None
    own = [x for x in call.given[1:] if isinstance(x, np.ndarray)]
    is_pair = (call.op, reader.op_type) == ("Conv", "BatchNormalization")
    if not is_pair or reader.input[0] in known or len(own) != len(call.given) - 1:
        return None
    gain, shift, mean, variance = (each.astype(np.float64) for each in constants)
    eps = next((each.f for each in reader.attribute if each.name == "epsilon"), 1e-5)
    scale = gain / np.sqrt(variance + eps)
    filters = own[0] * scale.reshape(-1, *[1] * (own[0].ndim - 1))
    return replace(call, inputs=[call[0], filters, (sum(own[1:]) - mean) * scale + shift])
