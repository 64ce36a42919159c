"""What a benchmark measured: a row of a table for people, and every run for a JSON file."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median


@dataclass(frozen=True)
class Row:
    work: str
    lahar: list[float]
    baseline: list[float]
    share: float | None = None
    limit: str = ""

    @property
    def ratio(self) -> float:
        return median(self.lahar) / median(self.baseline)

    def __str__(self) -> str:
        cells = [self.work, _spread(self.lahar), _spread(self.baseline), f"{self.ratio:.2f}"]
        if self.limit:
            share = "not measured" if self.share is None else f"{self.share:.0%} of {self.limit}"
            cells.append(share)
        return f"| {' | '.join(cells)} |"


def _spread(runs: list[float]) -> str:
    digits = max(0, 2 - math.floor(math.log10(median(runs))))
    return "{} ({}\N{EN DASH}{})".format(
        *(f"{pick(runs):,.{digits}f}" for pick in (median, min, max))
    )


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
