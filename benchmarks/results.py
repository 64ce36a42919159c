"""What a benchmark measured: a row of a table for people, and every run for a JSON file."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

_STEADY = 0.15
"""Runs are steady if none is further than this from their median."""


@dataclass(frozen=True)
class Row:
    work: str
    lahar: list[float]
    baseline: list[float]
    share: float | None = None
    limit: str = ""
    facts: dict[str, float] = field(default_factory=dict)
    """Whatever else was measured."""

    @property
    def ratio(self) -> float:
        return median(self.lahar) / median(self.baseline)

    def __str__(self) -> str:
        ours, theirs = _typical(self.lahar), _typical(self.baseline)
        ratios = _range(ours[0] / theirs[1], ours[1] / theirs[0], 2)
        cells = [self.work, _spread(self.lahar), _spread(self.baseline), ratios]
        if self.limit:
            share = "not measured" if self.share is None else f"{self.share:.0%} of {self.limit}"
            cells.append(share)
        cells += (f"{name} {value:,.2f}" for name, value in self.facts.items())
        return f"| {' | '.join(cells)} |"


def _typical(runs: list[float]) -> tuple[float, float]:
    """The median twice, or the least and the most of runs that are not steady."""
    middle = median(runs)
    is_steady = all(abs(run / middle - 1) <= _STEADY for run in runs)
    return (middle, middle) if is_steady else (min(runs), max(runs))


def _range(least: float, most: float, digits: int) -> str:
    return "\N{EN DASH}".join(dict.fromkeys(f"{each:,.{digits}f}" for each in (least, most)))


def _spread(runs: list[float]) -> str:
    digits = max(0, 2 - math.floor(math.log10(median(runs))))
    whole, (least, most) = _range(min(runs), max(runs), digits), _typical(runs)
    return f"{least:,.{digits}f} ({whole})" if least == most else whole


def shown(rows: Iterable[Row]) -> list[Row]:
    """Prints each as soon as it is measured."""
    seen = []
    for row in rows:
        print(row, flush=True)
        seen.append(row)
    return seen


def save(path: Path | None, rows: Iterable[Row], **more: object) -> None:
    if path:
        results = [asdict(row) | {"ratio": row.ratio} for row in rows]
        path.write_text(json.dumps({**more, "rows": results}, indent=1) + "\n")
