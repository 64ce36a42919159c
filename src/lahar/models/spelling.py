"""The ways in which vocabularies spell a token's bytes."""

import re

SPACE_MARK = "\u2581"

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a visible Latin-1 byte as itself, and numbers the others from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(256)) - set(_VISIBLE))
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(code): byte for code, byte in enumerate(_INVISIBLE, start=0x100)
}


def byte_level(token: str) -> bytes:
    try:
        return bytes(_BYTE_OF[character] for character in token)
    except KeyError:
        return token.encode()


def sentencepiece(token: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(byte[1])
    return token.replace(SPACE_MARK, " ").encode()


def wordpiece(token: str) -> bytes:
    return (token.removeprefix("##") if token.startswith("##") else f" {token}").encode()
