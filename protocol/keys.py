"""The cluster's secret, and the CURVE keys that every machine derives from it."""

import base64
import hashlib
import json
import os
import re
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import zmq
from zmq.utils import z85

from lahar.protocol.errors import LaharError
from lahar.protocol.paths import expanded

KEY_VARIABLE, KEY_FILE_VARIABLE = "LAHAR_KEY", "LAHAR_KEY_FILE"
HOW_TO_GIVE = f"give the cluster's key with --key-file, key_file or {KEY_VARIABLE}"

_PREFIX = "lahar-key-1-"
_TEXT = re.compile(rf"{_PREFIX}([\w-]{{43}})", re.ASCII)
_MAX_FILE_BYTES = 4096


class KeyPair(NamedTuple):
    """In ZeroMQ's Z85."""

    public: bytes
    secret: bytes


@dataclass(frozen=True)
class Key:
    secret: bytes = field(repr=False)

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_bytes(32))

    @classmethod
    def parse(cls, text: str, origin: str = "the key") -> Self:
        if not (isinstance(text, str) and (match := _TEXT.fullmatch(text.strip()))):
            raise LaharError(f"{origin} is not a key from `lahar keygen`, or is cut short")
        return cls(base64.urlsafe_b64decode(f"{match[1]}="))

    @property
    def text(self) -> str:
        return _PREFIX + base64.urlsafe_b64encode(self.secret).decode().rstrip("=")

    @property
    def listener(self) -> KeyPair:
        return self._derive(b"lahar listener")

    @property
    def caller(self) -> KeyPair:
        return self._derive(b"lahar caller")

    def _derive(self, role: bytes) -> KeyPair:
        secret = z85.encode(hashlib.blake2b(role, key=self.secret, digest_size=32).digest())
        return KeyPair(zmq.curve_public(secret), secret)


def find_key(file: Path | None = None) -> Key | None:
    """From `file`, or else from the environment."""
    if not file and (text := os.environ.get(KEY_VARIABLE)):
        return Key.parse(text, KEY_VARIABLE)
    if not (named := file or os.environ.get(KEY_FILE_VARIABLE)):
        return None
    try:
        with expanded(named).open("rb") as source:
            data = source.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise LaharError(f"cannot read the key file {named}: {error.strerror}") from None
    return Key.parse(data.decode(json.detect_encoding(data), "replace"), str(named))
