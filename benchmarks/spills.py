#!/usr/bin/env python3
"""Compile every variant that a device is offered, and list those that spill registers.

    python benchmarks/spills.py [CASE ...]

The cases are layers of a dense model, a mixture of experts and a hybrid, at 1 to 512 tokens.
Nothing runs, so a driver that only pretends to have the GPU will do; docs/kernels.md has the way.
"""

import sys
from collections.abc import Iterator

from lahar.protocol.graph import BufferKind
from lahar.protocol.steps import Limits, Run
from lahar.worker.checks.cases import LAYERS, Case
from lahar.worker.kernels.attention_runs import can_tile
from lahar.worker.kernels.dispatch import Target, Temp
from lahar.worker.kernels.lowering import lower
from lahar.worker.kernels.matrices import HostWeights, Slice, experts_in
from lahar.worker.kernels.tables import shape_of
from lahar.worker.kernels.tuning import every_trial
from lahar.worker.vulkan.device import Device
from lahar.worker.vulkan.info import DeviceInfo
from lahar.worker.vulkan.instance import Instance
from lahar.worker.vulkan.pipelines import Kernel

LIMITS = Limits(context=8192, kv_pages=128, recurrent_slots=32, step_tokens=512, step_rows=32)
DECODE = Run(position=4000, count=1, pages=(0,), sampled=1)
STEPS = [*([DECODE] * n for n in (1, 4, 8, 32)), [DECODE.model_copy(update={"count": 512})]]


def kernels_of(case: Case, info: DeviceInfo) -> Iterator[Kernel]:
    resident = {
        b.name: [Slice(Temp(0), 0, b.rows(LIMITS.extents_of(b)) // experts_in(b))]
        for b in case.buffers.values()
        if b.kind in (BufferKind.WEIGHT, BufferKind.STATE)
    }
    for runs in STEPS:
        shape = shape_of(runs, LIMITS, can_tile(info, case.nodes, case.buffers))
        for trial in every_trial():
            target = Target(info, shape, case.buffers, resident, Temp(0), {}, trial, HostWeights())
            yield from (each.kernel for each in lower(case.nodes, [case.result], target))


def main(names: list[str]) -> int:
    # Nothing is closed, since a pretended GPU crashes when it is waited for.
    info, spilling = (instance := Instance()).devices()[0], 0
    pipelines = Device(instance, info, keeps_statistics=True).pipelines
    kernels = dict.fromkeys(k for name in names for k in kernels_of(Case(name, False), info))
    pipelines.compile(kernels)
    for kernel in kernels:
        counts = pipelines.statistics(kernel).items()
        # AMD's scalar registers spill into vector registers, and not into memory.
        spills = [n for name, n in counts if "spill" in name.lower() and "SGPR" not in name]
        if not spills:
            sys.exit(f"{info.driver} does not count spills")
        if any(spills):
            spilling += 1
            print(sum(spills), kernel.name, kernel.threads, dict(kernel.constants))
    print(f"{info.name}: {spilling} of {len(kernels)} kernels spill")
    return bool(spilling)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [*LAYERS]))
