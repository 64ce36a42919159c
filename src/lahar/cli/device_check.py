"""`lahar devices --check`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby

from lahar.cli.tables import print_table
from lahar.protocol.errors import LaharError
from lahar.protocol.graph.text import printable
from lahar.scheduler.reports.units import counted, duration, figure, percent
from lahar.worker.checks.cases import CASES
from lahar.worker.checks.runner import Outcome, check
from lahar.worker.gpu.backend import open_gpu
from lahar.worker.vulkan.info import choose_device


def check_device(device: str, cases: Sequence[str], as_json: bool) -> None:
    if unknown := set(cases) - CASES.keys():
        raise LaharError(f"there is no case {min(unknown)!r}; choose from {', '.join(CASES)}")
    with open_gpu(lambda devices: choose_device(devices, device)) as gpu:
        info = gpu.device.info
        if not as_json:
            print(
                printable(f"Checking {info.name} ({info.driver}). This takes minutes."), flush=True
            )
        outcomes = [outcome for name in cases or CASES for outcome in check(gpu, name)]
    if as_json:
        found = asdict(info) | {"extensions": sorted(info.extensions)} | gpu.ceilings.model_dump()
        found["bandwidth_gbps"] = gpu.bandwidth_gbps
        print(json.dumps({"device": found, "outcomes": [*map(asdict, outcomes)]}))
    else:
        print_table(
            ("Case", "Tokens", "Right", "Largest error", "Best time", "GB/s", "GFLOP/s"),
            (_row([*same]) for _, same in groupby(outcomes, lambda x: (x.case, x.tokens))),
        )
    if wrong := sum(not outcome.is_right for outcome in outcomes):
        raise LaharError(
            f"{counted(wrong, 'run')} of {len(outcomes)} differed from NumPy. Update the driver, "
            f"and if that does not help, send us the output of `lahar devices --check --json`"
        )


def _row(same: Sequence[Outcome]) -> list[str]:
    first, right = same[0], [outcome for outcome in same if outcome.is_right]
    errors = [outcome.error for outcome in same if outcome.error is not None]
    row = [first.case, str(first.tokens), f"{len(right)} of {len(same)}"]
    row.append(percent(100 * max(errors)) if len(errors) == len(same) else "not finite")
    ns = min((sum(ns for _, ns in outcome.dispatch_ns) for outcome in right), default=0)
    if not ns:
        return [*row, "", "", ""]
    return [*row, duration(ns), figure(first.weight_bytes / ns), figure(first.flops / ns)]
