"""How much of each gap between tokens a report explains, with one worker and with two.

    python benchmarks/attribution.py MODEL out/attribution

It leaves each run's folder there, and prints a Markdown table.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from lahar.scheduler.reports.units import duration

COLUMNS = (
    "Workers",
    "Gap",
    "GPU kernels",
    "Unexplained",
    "Gaps within 5%",
    "Clocks",
    "A sampled step's overhead",
)


def row(model: str, folder: Path, workers: int, tokens: int) -> list[str]:
    command = [sys.executable, "-m", "lahar", "run", model, "Once upon a time", "--raw", "--seed=1"]
    flags = [f"-n{tokens}", f"--workers={workers}", f"--out={folder}"]
    subprocess.run([*command, *flags], stdout=subprocess.DEVNULL, check=True)
    measured = json.loads((folder / "report.json").read_text())["measured"]
    phase = measured["phases"]["decode"]
    gaps = phase["gaps"]
    doubt_ns = max(x["uncertainty_ns"] for x in measured["clocks"] if x["clock"] == "worker")
    return [
        str(workers),
        duration(gaps["mean_ns"]),
        f"{sum(part['share_pct'] for part in gaps['parts'] if part['kind'] == 'gpu'):.1f}%",
        f"{gaps['unexplained_ns_per_gap'] / gaps['mean_ns']:.2%}",
        f"{gaps['explained']} of {gaps['count']}",
        f"±{duration(doubt_ns)}",
        "unknown" if (extra_ns := phase["sampling_extra_ns"]) is None else duration(extra_ns),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument("-n", "--tokens", type=int, default=512)
    arguments = parser.parse_args()
    rows = [row(arguments.model, arguments.out / str(n), n, arguments.tokens) for n in (1, 2)]
    for cells in (COLUMNS, ["---"] * len(COLUMNS), *rows):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
