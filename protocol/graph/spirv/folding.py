"""Evaluates the expressions that a module builds from its specialization constants."""

import math
import operator as op
from collections.abc import Callable, Mapping, Sequence

_ON_UNSIGNED: Mapping[int, Callable[..., int]] = {
    126: op.neg,
    128: op.add,
    130: op.sub,
    132: op.mul,
    134: op.floordiv,
    137: op.mod,
    164: op.eq,
    165: op.ne,
    166: op.or_,
    167: op.and_,
    168: op.not_,
    169: lambda condition, a, b: a if condition else b,
    170: op.eq,
    171: op.ne,
    172: op.gt,
    174: op.ge,
    176: op.lt,
    178: op.le,
    194: lambda a, b: a >> b % 32,
    196: lambda a, b: a << b % 32,
    197: op.or_,
    198: op.xor,
    199: op.and_,
    200: op.invert,
}
_ON_SIGNED: Mapping[int, Callable[..., int]] = {
    135: lambda a, b: math.trunc(a / b),
    138: lambda a, b: a - math.trunc(a / b) * b,
    139: op.mod,
    173: op.gt,
    175: op.ge,
    177: op.lt,
    179: op.le,
    195: lambda a, b: a >> b % 32,
}


def fold(opcode: int, words: Sequence[int]) -> int | None:
    """The result as an unsigned word. None for an unknown operation, or a division by zero."""
    try:
        if opcode in _ON_SIGNED:
            return _ON_SIGNED[opcode](*(word - (word >> 31 << 32) for word in words)) % 2**32
        return _ON_UNSIGNED[opcode](*words) % 2**32 if opcode in _ON_UNSIGNED else None
    except ZeroDivisionError:
        return None
