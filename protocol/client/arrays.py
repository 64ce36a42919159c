"""Turns what a caller passes into the arrays and weights that a graph needs."""

import operator
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from lahar.protocol.errors import GraphError, LaharError
from lahar.protocol.graph import Buffer, BufferKind, Graph, TensorType
from lahar.protocol.graph.arrays import real_array
from lahar.protocol.graph.dimensions import sizes_in
from lahar.protocol.scattered import Scattered, WeightBytes
from lahar.protocol.values import Array


def input_arrays(
    buffers: Mapping[str, Buffer], inputs: Mapping[str, ArrayLike] | None
) -> dict[str, Array]:
    """Copies, in the graph's types. The scheduler checks the names and shapes."""
    if inputs is None:
        return {}
    if not (isinstance(inputs, Mapping) and all(isinstance(name, str) for name in inputs)):
        raise GraphError('inputs are a dict of arrays by name, such as {"x": values}')
    arrays = {}
    for name, values in inputs.items():
        array = real_array(values, f"input {name!r}")
        is_ids = name in buffers and buffers[name].type is TensorType.I32
        with np.errstate(all="ignore"):
            arrays[name] = array.astype(np.int32 if is_ids else np.float32)
        if not array.ndim and name in buffers and buffers[name].shape == (1,):
            array, arrays[name] = array[None], arrays[name][None]
        if is_ids and not np.array_equal(arrays[name], array):
            raise GraphError(f"input {name!r} must hold whole numbers that fit 32 bits")
        if array.dtype.itemsize > 4 and (np.isinf(arrays[name]) & np.isfinite(array)).any():
            raise GraphError(f"input {name!r} has a number beyond float32's limit of 3.4e38")
    return arrays


def token_ids(tokens: Iterable[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, tokens))
    except TypeError:
        raise LaharError("tokens are a flat list of ids; see Tokenizer.encode") from None


def prompt_array(tokens: Iterable[int]) -> Array:
    if isinstance(tokens, np.ndarray) and tokens.dtype == np.int32 and tokens.ndim == 1:
        return tokens.copy()
    try:
        return np.array(token_ids(tokens), np.int32)
    except OverflowError:
        raise LaharError("the prompt has an id that does not fit 32 bits") from None


def rows_per_step(graph: Graph, arrays: Mapping[str, Array]) -> int:
    per_token = (
        a for name, a in arrays.items() if name in graph.buffers and graph.buffers[name].axis
    )
    return max((len(array) for array in per_token if array.ndim), default=1) or 1


def sized_for(graph: Graph, arrays: Mapping[str, Array]) -> Graph:
    """A copy that is placed and analysed at the sizes of these inputs."""
    shapes = {name: array.shape for name, array in arrays.items() if array.size}
    inputs = (buffer for buffer in graph.buffers.values() if buffer.kind is BufferKind.INPUT)
    if sizes := sizes_in(inputs, shapes):
        graph = graph.copy()
        graph.set_assumed_sizes(sizes)
    return graph


def weight_bytes(graph: Graph, supplied: Mapping[str, WeightBytes]) -> dict[str, WeightBytes]:
    """The bytes of every weight that a node reads, by sha256."""
    found: dict[str, WeightBytes] = {}
    for name in dict.fromkeys(name for node in graph.nodes for name in node.inputs):
        if (weight := graph.buffers[name]).sha256 is None:
            continue
        data = graph.inline_weights.get(name, supplied.get(weight.sha256))
        if data is None:
            raise GraphError(
                f"the bytes of weight {name!r} were not supplied; give the model that the graph "
                "was made from, with --weights (in Python, weights=model.weights)"
            )
        view = data if isinstance(data, Scattered) else memoryview(data)
        if view.nbytes != weight.nbytes({}):
            raise GraphError(f"{view.nbytes:,} bytes do not fit the weight {weight}")
        found[weight.sha256] = (
            view if isinstance(view, Scattered) or view.c_contiguous else bytes(view)
        )
    return found


def bitmask(allowed: ArrayLike) -> Array:
    mask = np.array(allowed)
    if mask.ndim != 1 or mask.dtype not in (np.int32, np.uint32):
        raise GraphError("a mask of allowed tokens is a flat int32 array, with a bit for each")
    return mask.view(np.int32)
