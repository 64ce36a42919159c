"""The safetensors container: a length, a JSON header of that length, then the tensors' bytes."""

import math
import re
from pathlib import Path
from typing import Any, TypeAlias

from lahar.models.checkpoint import RawTensor, Tensor
from lahar.models.files import CheckpointFile, LocalFile, parse_object
from lahar.models.settings import Settings
from lahar.protocol.errors import ModelError
from lahar.protocol.graph import TensorType
from lahar.protocol.graph.buffers import MAX_RANK

WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"

_MAX_HEADER_BYTES = 100_000_000
_TENSOR_TYPES = {"F32": TensorType.F32, "F16": TensorType.F16, "BF16": TensorType.BF16}


Stored: TypeAlias = dict[str, Tensor | RawTensor]
"""By the names in the file."""


def read_folder(folder: Path, *, has_tensors: bool = True) -> Stored:
    """The tensors in a checkpoint's one file, or in its shards."""
    return {
        name: tensor
        for path in _weight_files(folder)
        for name, tensor in read_tensors(LocalFile(path, has_tensors=has_tensors)).items()
    }


def has_weight_files(folder: Path) -> bool:
    if (folder / WEIGHTS).exists():
        return True
    index = folder / SHARD_INDEX
    return index.exists() and all((folder / name).exists() for name in shard_names(index))


def shard_names(index_path: Path) -> list[str]:
    index = Settings.from_json(index_path)
    names = index.get("weight_map", dict).values()
    if not all(isinstance(name, str) and re.fullmatch(r"[^/\\\0]+", name) for name in names):
        raise index.invalid("weight_map", "a map from tensors to files in the same folder")
    return sorted(set(names))


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / SHARD_INDEX).exists():
        raise ModelError(f"{folder} has no {WEIGHTS} or {SHARD_INDEX}; Lahar needs safetensors")
    shards = [folder / name for name in shard_names(folder / SHARD_INDEX)]
    if missing := [shard.name for shard in shards if not shard.exists()]:
        raise ModelError(f"{folder} lacks the shard {missing[0]}; download it again")
    return shards


def read_tensors(file: CheckpointFile) -> Stored:
    path = file.path
    header_bytes = int.from_bytes(file.read(0, 8), "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise ModelError(f"{path} is not safetensors: it claims a {header_bytes:,}-byte header")
    start = 8 + header_bytes
    if start > file.size:
        raise file.cut_short("header")
    header = parse_object(file.read(8, header_bytes), f"the header of {path}")
    header.pop("__metadata__", None)
    return {name: _tensor(file, start, name, entry) for name, entry in header.items()}


def _tensor(file: CheckpointFile, start: int, name: str, entry: Any) -> Tensor | RawTensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if len(
            shape
        ) <= MAX_RANK and all(map(_is_size, [*shape, begin, end])):
            tensor = (
                Tensor(name, _TENSOR_TYPES[dtype], tuple(shape), file, start + begin)
                if dtype in _TENSOR_TYPES
                else RawTensor(name, dtype, tuple(shape), file, start + begin, end - begin)
            )
        case _:
            raise file.damaged(f"the entry for {name[:80]!r} is malformed")
    if not 0 <= end - begin == (math.prod(shape) if dtype == "U8" else tensor.nbytes):
        raise file.damaged(f"the offsets of {name[:80]!r} do not fit its shape")
    if file.has_tensors and start + end > file.size:
        raise file.cut_short("tensor data")
    return tensor


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**64
