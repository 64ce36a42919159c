"""The safetensors container: a length, a JSON header of that length, then the tensors' bytes."""

from pathlib import Path
from typing import Any

from lahar.models.checkpoint import Tensor
from lahar.models.files import MappedFile, map_file, parse_object
from lahar.protocol.errors import ModelError
from lahar.protocol.graph import TensorType
from lahar.protocol.graph.buffers import MAX_RANK

_MAX_HEADER_BYTES = 100_000_000
_TENSOR_TYPES = {"F32": TensorType.F32, "F16": TensorType.F16, "BF16": TensorType.BF16}


def read_safetensors(path: Path) -> dict[str, Tensor]:
    file = map_file(path)
    header_bytes = int.from_bytes(file.data[:8], "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise ModelError(f"{path} is not safetensors: it claims a {header_bytes:,}-byte header")
    start = 8 + header_bytes
    if start > len(file.data):
        raise file.cut_short("header")
    header = parse_object(bytes(file.data[8:start]), f"the header of {path}")
    header.pop("__metadata__", None)
    return {name: _tensor(file, start, name, entry) for name, entry in header.items()}


def _tensor(file: MappedFile, start: int, name: str, entry: Any) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if len(
            shape
        ) <= MAX_RANK and all(map(_is_size, [*shape, begin, end])):
            if dtype not in _TENSOR_TYPES:
                raise ModelError(
                    f"{file.path}: tensor {name[:80]!r} has the unsupported type {dtype[:20]}; "
                    f"Lahar reads {', '.join(_TENSOR_TYPES)} from safetensors"
                )
            tensor = Tensor(name, _TENSOR_TYPES[dtype], tuple(shape), file, start + begin)
        case _:
            raise file.damaged(f"the entry for {name[:80]!r} is malformed")
    if end - begin != tensor.nbytes:
        raise file.damaged(f"the offsets of {name[:80]!r} do not fit its shape")
    if start + end > len(file.data):
        raise file.cut_short("tensor data")
    return tensor


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**64
