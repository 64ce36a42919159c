"""The GGUF container. Every count is checked against the file's size before it is acted on."""

import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lahar.models.checkpoint import Tensor
from lahar.models.files import MappedFile, map_file
from lahar.models.settings import Settings
from lahar.protocol.errors import ModelError
from lahar.protocol.graph import TensorType

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_MAX_ENTRIES = 2**16
_MAX_ARRAY_LENGTH = 2**22
_MAX_RANK = 4

_STRING, _ARRAY = 8, 9
_SCALARS = dict(enumerate("BbHhIif?")) | dict(enumerate("Qqd", start=10))
"""The `struct` code of each metadata type that is a number."""
_LENGTH = struct.Struct("<Q")

_TYPE_IDS = {
    "F32": 0,
    "F16": 1,
    "BF16": 30,
    "Q4_0": 2,
    "Q4_1": 3,
    "Q5_0": 6,
    "Q5_1": 7,
    "Q8_0": 8,
    "Q2_K": 10,
    "Q3_K": 11,
    "Q4_K": 12,
    "Q5_K": 13,
    "Q6_K": 14,
    "IQ4_NL": 20,
    "IQ4_XS": 23,
    "MXFP4": 39,
}
_TENSOR_TYPES = {_TYPE_IDS[type.name]: type for type in TensorType if type.name in _TYPE_IDS}


@dataclass(frozen=True)
class StringArray:
    """Length-prefixed strings, left in the file until they are wanted."""

    data: memoryview = field(repr=False)
    length: int

    def decode(self) -> list[str]:
        data, length_at = bytes(self.data), _LENGTH.unpack_from
        strings, end = [], 0
        for _ in range(self.length):
            start = end + 8
            end = start + length_at(data, end)[0]
            strings.append(data[start:end].decode(errors="replace"))
        return strings


@dataclass(frozen=True)
class NumberArray:
    data: memoryview = field(repr=False)
    code: str

    def decode(self) -> list[float]:
        return list(np.frombuffer(self.data, f"<{self.code}").tolist())


@dataclass(frozen=True)
class GgufFile:
    metadata: Settings
    tensors: dict[str, Tensor]


def read_metadata(path: Path) -> Settings:
    """Whatever the state or the types of the tensors."""
    return _read_to_tensors(map_file(path))[0]


def _read_to_tensors(file: MappedFile) -> tuple[Settings, "_Reader", int]:
    path = file.path
    if not _MAGIC.startswith(file.data[:4]):
        raise ModelError(
            f"{path} is not a GGUF file; for safetensors, give the checkpoint's folder"
        )
    reader = _Reader(file)
    reader.take(len(_MAGIC))
    if (version := reader.scalar("I")) not in _VERSIONS:
        raise ModelError(f"{path} has GGUF version {version}; Lahar reads little-endian 2 and 3")
    tensor_count = reader.count("Q", "tensors", _MAX_ENTRIES)
    key_count = reader.count("Q", "metadata keys", _MAX_ENTRIES)
    reader.part = "metadata"
    metadata = Settings(path, {reader.string(): reader.value() for _ in range(key_count)})
    return metadata, reader, tensor_count


def read_gguf(path: Path) -> GgufFile:
    file = map_file(path)
    metadata, reader, tensor_count = _read_to_tensors(file)
    reader.part = "list of tensors"
    entries = [reader.tensor_entry() for _ in range(tensor_count)]
    start = reader.offset + -reader.offset % metadata.count("general.alignment", 32)
    tensors = {
        name: Tensor(name, type, shape, file, start + offset)
        for name, shape, type, offset in entries
    }
    if len(tensors) < len(entries):
        raise file.damaged("two tensors have one name")
    if any(tensor.offset + tensor.nbytes > len(file.data) for tensor in tensors.values()):
        raise file.cut_short("tensor data")
    return GgufFile(metadata, tensors)


class _Reader:
    def __init__(self, file: MappedFile) -> None:
        self._file = file
        self.offset = 0
        self.part = "header"

    def take(self, nbytes: int) -> memoryview:
        if self.offset + nbytes > len(self._file.data):
            raise self._file.cut_short(self.part)
        self.offset += nbytes
        return self._file.data[self.offset - nbytes : self.offset]

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, code: str, what: str, limit: int) -> int:
        count: int = self.scalar(code)
        if count > limit:
            raise self._file.damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        return str(self.take(self.count("Q", "bytes in a string", 2**26)), "utf-8", "replace")

    def value(self) -> Any:
        kind = self.scalar("I")
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.scalar(self._scalar_code(kind))
        kind = self.scalar("I")
        length = self.count("Q", "items in an array", _MAX_ARRAY_LENGTH)
        if kind == _STRING:
            return StringArray(self._take_strings(length), length)
        code = self._scalar_code(kind)
        return NumberArray(self.take(length * struct.calcsize(f"<{code}")), code)

    def tensor_entry(self) -> tuple[str, tuple[int, ...], TensorType, int]:
        name = self.string()
        rank = self.count("I", "dimensions in a tensor", _MAX_RANK)
        shape = tuple(self.scalar("Q") for _ in range(rank))[::-1]
        type_id, offset = self.scalar("I"), self.scalar("Q")
        if type_id not in _TENSOR_TYPES:
            raise ModelError(
                f"{self._file.path}: tensor {name[:80]!r} has the unsupported type "
                f"{_type_name(type_id)}; Lahar reads "
                f"{', '.join(type.name for type in _TENSOR_TYPES.values())}"
            )
        type = _TENSOR_TYPES[type_id]
        if not shape or shape[-1] % type.block_elements:
            raise self._file.damaged(f"{name[:80]!r} is {type.name} with the shape {list(shape)}")
        return name, shape, type, offset

    def _scalar_code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self._file.damaged(f"its metadata has a value of the unknown type {kind}")
        return _SCALARS[kind]

    def _take_strings(self, count: int) -> memoryview:
        # Runs for every token and merge at each launch, so it does nothing but hop.
        data, length_at, end = self._file.data, _LENGTH.unpack_from, self.offset
        try:
            for _ in range(count):
                end += 8 + length_at(data, end)[0]
        except (struct.error, OverflowError):
            raise self._file.cut_short(self.part) from None
        return self.take(end - self.offset)


def _type_name(type_id: int) -> str:
    from gguf import GGMLQuantizationType

    return next((type.name for type in GGMLQuantizationType if type == type_id), str(type_id))
