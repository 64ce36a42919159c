"""Quantities as people read them."""

from collections.abc import Sequence
from decimal import Decimal

_MAX_LISTED = 3


def figure(value: float) -> str:
    """Three significant digits, or the whole part if that is longer."""
    return f"{value:,.0f}" if value >= 100 else _plain(value, 3)


def percent(pct: float) -> str:
    return f"{pct:.0f}%" if pct >= 10 else f"{_plain(pct, 2)}%"


def duration(ns: float) -> str:
    return "-" * (ns < 0) + _scaled(abs(ns), ("ns", "µs", "ms", "s"))


def size(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB"))


def flops(count: float) -> str:
    return _scaled(count, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def listed(names: Sequence[str]) -> str:
    if len(names) > _MAX_LISTED:
        return f"{', '.join(names[: _MAX_LISTED - 1])} and {len(names) - _MAX_LISTED + 1:,} more"
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def _plain(value: float, digits: int) -> str:
    """Never with an exponent."""
    return f"{Decimal(f'{value:.{digits}g}'):f}"


def _scaled(value: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if round(value) < 1000:
            return f"{figure(value)} {unit}"
        value /= 1000
    return f"{figure(value)} {units[-1]}"
