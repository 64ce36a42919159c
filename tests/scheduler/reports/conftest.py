import numpy as np
import pytest

from lahar.protocol.graph import Graph, HardwareInfo
from lahar.protocol.timing import (
    DispatchInfo,
    Placed,
    Recorded,
    StagePlacement,
    StageSpan,
    StepTimed,
)
from lahar.scheduler.reports import Measurements


class Run:
    """A small graph on two workers, and a short way to write its timing events."""

    def __init__(self, name="tiny", workers=("w0", "w1")):
        self.graph = graph = Graph(name)
        x = graph.input("x", ("tokens", 8))
        # For one token, these move 320, 64, 64 and 64 bytes; attention adds 32 for each of depth.
        x = graph.apply("matmul", x, graph.weight("w", np.ones((8, 8))), name="project", layer=0)
        x = graph.apply("softmax", x, name="normalise", layer=1)
        cache = graph.state("cache", 8)
        x = graph.apply("flash_attn", x, cache, cache, head_dim=8, name="attend", layer=1)
        graph.output(graph.apply("softmax", x, name="finish", domain="cpu_host"))
        self.workers = workers
        self.events = [
            Placed(
                program=7,
                graph=name,
                load_ns=1_500_000_000,
                stages=(self._stage(0, 100, [[0], [1]]), self._stage(1, 10, [[2], [3]])),
            )
        ]

    def _stage(self, stage, bandwidth_gbps, batches):
        return StagePlacement(
            stage=stage,
            worker=self.workers[stage],
            device=f"card {stage}",
            hardware=HardwareInfo(bandwidth_gbps=bandwidth_gbps, compute_units=25, wave_size=32),
            layers=(stage, 1),
            batches=batches,
            weight_bytes=256,
        )

    def dispatch(self, kernel, *nodes, groups=1, domain="gpu_compute"):
        return DispatchInfo(
            kernel=kernel,
            domain=domain,
            nodes=nodes,
            workgroups=(groups, 1, 1),
            threads_per_workgroup=32,
        )

    def record(self, recording, *dispatches, stage=0):
        self.events.append(
            Recorded(program=7, stage=stage, recording=recording, dispatches=dispatches)
        )

    def span(self, stage=0, **fields):
        instants = dict.fromkeys(["received_ns", "started_ns", "submitted_ns", "finished_ns"], 0)
        defaults = {"worker": self.workers[stage], "gpu_ns": 0, "host_ns": 0, **instants}
        return StageSpan(stage=stage, **defaults | fields)

    def step(self, issued_ns, finished_ns, *spans, **fields):
        defaults = {"program": 7, "phase": "decode", "tokens": 1, "sequences": 1, "depth": 2}
        instants = {"issued_ns": issued_ns, "finished_ns": finished_ns}
        self.events.append(
            StepTimed(step=len(self.events), stages=spans, **instants | defaults | fields)
        )

    def sample(self, recording, *dispatch_ns, stage=0, **fields):
        self.step(0, 1, self.span(stage, recording=recording, dispatch_ns=dispatch_ns), **fields)

    def measurements(self):
        measurements = Measurements()
        for event in self.events:
            measurements.add(event)
        return measurements


@pytest.fixture
def make_run():
    return Run


@pytest.fixture
def run():
    return Run()
