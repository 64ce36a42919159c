"""Messages as ZeroMQ frames: a msgpack header, then a frame for each large array."""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import msgpack
import numpy as np
from pydantic import ValidationError

from lahar.protocol.errors import LaharError, explain
from lahar.protocol.messages import MESSAGE_TYPES, Message

# Other people's clients speak the part of version 3 in docs/protocol.md, which must keep working.
VERSION = 3
MAX_FRAME_BYTES = 256 * 2**20

Frame: TypeAlias = bytes | memoryview

_INLINE_BYTES = 32 * 2**10
_ARRAY = 1
_DTYPES = ("<f4", "<f2", "<i4", "|u1")
_BY_NAME = {kind.__name__: kind for kind in MESSAGE_TYPES}
# Two of msgpack's default buffers at once make the heap grow and shrink, at 45 µs a message.
_pack = partial(msgpack.packb, buf_size=2**10)  # type: ignore[call-arg]  # The stubs lack it.


class MalformedMessage(LaharError):
    def __init__(self, reason: str, request: object = None) -> None:
        super().__init__(reason)
        self.request = request if isinstance(request, int) and 0 <= request < 2**63 else None


class VersionMismatch(MalformedMessage):
    pass


def encode(message: Message) -> list[Frame]:
    attached: list[Frame] = []

    def pack_array(array: object) -> msgpack.ExtType:
        assert isinstance(array, np.ndarray), type(array)
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        body: Frame | int = data
        if data.nbytes > _INLINE_BYTES:
            body = len(attached)
            attached.append(data)
        return msgpack.ExtType(_ARRAY, _pack((array.dtype.str, array.shape, body)))

    envelope = (VERSION, type(message).__name__, message.model_dump())
    frames = [_pack(envelope, default=pack_array, unicode_errors="replace"), *attached]
    if (largest := max(map(len, frames))) > MAX_FRAME_BYTES:
        raise LaharError(f"cannot send {largest:,} bytes in one array; the limit is 256 MiB")
    return frames


def decode(frames: Sequence[Frame]) -> Message:
    def unpack_array(code: int, packed: bytes) -> object:
        dtype, shape, body = msgpack.unpackb(packed)
        if code != _ARRAY or dtype not in _DTYPES:
            raise ValueError("unknown array type")
        data = frames[1:][body] if isinstance(body, int) else body
        return np.frombuffer(data, dtype).reshape(shape)

    try:
        version, name, fields = msgpack.unpackb(
            frames[0], ext_hook=unpack_array, use_list=False, strict_map_key=False
        )
        request = fields.get("request")
        if version != VERSION:
            raise VersionMismatch(
                f"the other end speaks protocol version {int(version)}, and this one speaks "
                f"{VERSION}; install the same Lahar on both",
                request,
            )
        if name not in _BY_NAME:
            raise MalformedMessage(f"unknown message type {str(name)[:60]!r}", request)
        return _BY_NAME[name].model_validate(fields)
    except ValidationError as error:
        raise MalformedMessage(f"invalid {name} message: {explain(error)}", request) from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError):
        raise MalformedMessage("malformed message: not a Lahar msgpack envelope") from None
