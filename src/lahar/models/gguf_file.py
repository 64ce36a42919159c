"""The GGUF container. Every count is checked against the file's size before it is acted on.

`gguf.GGUFReader` would take 9 s on a vocabulary of 128,000, at every launch. It also trusts a
file's counts, and maps the whole file, so it cannot read a header alone or from the hub.
"""

import struct
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lahar.models.checkpoint import Tensor
from lahar.models.files import CheckpointFile
from lahar.models.settings import Settings
from lahar.protocol.errors import ModelError
from lahar.protocol.graph import TensorType

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_MAX_ENTRIES = 2**16
_MAX_ARRAY_LENGTH = 2**22
_MAX_RANK = 4
_MAX_HEADER_BYTES = 2**28
_FIRST_READ_BYTES = 2**20

_STRING, _ARRAY = 8, 9
_SCALARS = dict(enumerate("BbHhIif?")) | dict(enumerate("Qqd", start=10))
"""The `struct` code of each metadata type that is a number."""
_LENGTH = struct.Struct("<Q")

_TENSOR_TYPES = {type.gguf_id: type for type in TensorType if type is not TensorType.I32}


@dataclass(frozen=True)
class StringArray:
    """Length-prefixed strings, undecoded until they are wanted."""

    data: bytes = field(repr=False)
    length: int

    def decode(self) -> list[str]:
        data, length_at = self.data, _LENGTH.unpack_from
        strings, end = [], 0
        for _ in range(self.length):
            start = end + 8
            end = start + length_at(data, end)[0]
            strings.append(data[start:end].decode(errors="replace"))
        return strings


@dataclass(frozen=True)
class NumberArray:
    data: bytes = field(repr=False)
    code: str

    def decode(self) -> list[float]:
        return list(np.frombuffer(self.data, f"<{self.code}").tolist())


@dataclass(frozen=True)
class GgufFile:
    metadata: Settings
    tensors: dict[str, Tensor]


def read_metadata(file: CheckpointFile) -> Settings:
    """Whatever the state or the types of the tensors."""
    return _read_to_tensors(file)[0]


def _read_to_tensors(file: CheckpointFile) -> tuple[Settings, "_Reader", int]:
    path = file.path
    if not _MAGIC.startswith(file.read(0, 4)):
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


def read_gguf(file: CheckpointFile) -> GgufFile:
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
    if file.has_tensors and any(t.offset + t.nbytes > file.size for t in tensors.values()):
        raise file.cut_short("tensor data")
    return GgufFile(metadata, tensors)


class _Reader:
    def __init__(self, file: CheckpointFile) -> None:
        self._file = file
        self._header = bytearray()
        self.offset = 0
        self.part = "header"

    def take(self, nbytes: int) -> bytes:
        self._read_to(self.offset + nbytes)
        self.offset += nbytes
        return bytes(self._header[self.offset - nbytes : self.offset])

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

    def _take_strings(self, count: int) -> bytes:
        # Runs for every token and merge at each launch, so it does nothing but hop.
        header, length_at, end = self._header, _LENGTH.unpack_from, self.offset
        for _ in range(count):
            if end + 8 > len(header):
                self._read_to(end + 8)
            end += 8 + length_at(header, end)[0]
        return self.take(end - self.offset)

    def _read_to(self, end: int) -> None:
        """Nothing tells a header's length, so each read doubles what has been read."""
        if end <= (have := len(self._header)):
            return
        if end > self._file.size:
            raise self._file.cut_short(self.part)
        if end > _MAX_HEADER_BYTES:
            raise self._file.damaged("its header is longer than the limit of 256 MiB")
        self._header += self._file.read(have, max(end - have, have, _FIRST_READ_BYTES))


def _type_name(type_id: int) -> str:
    from gguf import GGMLQuantizationType

    return next((type.name for type in GGMLQuantizationType if type == type_id), str(type_id))
