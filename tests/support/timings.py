"""Plays a pipeline in made-up time, so that every part of every gap is known beforehand."""

import random
from dataclasses import dataclass, field

from lahar.protocol.graph import Graph, HardwareInfo
from lahar.protocol.timing import (
    DispatchInfo,
    GpuRun,
    Placed,
    Recorded,
    StagePlacement,
    StageSpan,
    StepTimed,
)
from lahar.scheduler.reports import Measurements, TimingLog
from lahar.scheduler.reports.report import measure
from lahar.scheduler.reports.runs import LOG, begin_folder

US = 1000
QUEUE, LAUNCH, GPU_LATENCY, READ_BACK, REPORT = 5 * US, 50 * US, 10 * US, 30 * US, 20 * US
SCHEDULER, DELIVERY, STAMPS = 40 * US, 60 * US, 8 * US
WIDTH = 1024
LAYER_BYTES = 4 * WIDTH * (WIDTH + 2)

_AHEAD = 3
_EPOCH = 10**12


@dataclass
class Worker:
    name: str
    layers: int = 4
    layer_ns: int = 500 * US
    host_ns: int = 0
    """In a host node in the middle of its stage."""
    link_ns: int = 50 * US
    """From the worker before it in the ring."""
    control_ns: int = 100 * US
    asleep_ns: int = 0
    """It takes each message up to this late."""
    ahead_ns: int = 0
    drift: float = 0

    def clock(self, true_ns):
        return round(true_ns * (1 + self.drift)) + self.ahead_ns


@dataclass
class Simulation:
    workers: list
    steps: int = 40
    streams: int = 1
    is_parallel: bool = False
    """The last worker joins the others' branches, in place of a chain."""
    noise: float = 0
    seed: int = 0
    late_reads: dict = field(default_factory=dict)
    name: str = "model"

    def __post_init__(self):
        self.graph, self._nodes = self._build()
        self._random = random.Random(self.seed)
        self.events = [self._placed(), *map(self._recorded, range(len(self.workers)))]
        self._launched, self._gpu_free, self._finished, retired, read = {}, {}, {}, [], 0
        for step in range(self.steps):
            issued = retired[step - _AHEAD] - SCHEDULER // 2 if step >= _AHEAD else _EPOCH + step
            stages = [self._stage(step, stage, issued) for stage in range(len(self.workers))]
            retired.append(max(returned for _, returned in stages) + SCHEDULER)
            read = max(read + US, retired[-1] + DELIVERY + self.late_reads.get(step, 0))
            self.events.append(
                StepTimed(
                    program=1,
                    step=step,
                    phase="decode",
                    tokens=1,
                    sampled=1,
                    sequences=1,
                    depth=step + 1,
                    issued_ns=issued,
                    returned_ns=[returned for _, returned in stages],
                    finished_ns=retired[-1],
                    delivered_ns=read + 7 * _EPOCH,
                    stages=[span for span, _ in stages],
                )
            )

    def measurements(self):
        measurements = Measurements()
        for event in self.events:
            measurements.add(event)
        return measurements

    def measured(self):
        return measure(self.graph, self.measurements())

    def save(self, folder):
        """As a run that crashed before it wrote its reports."""
        begin_folder(folder, self.graph)
        with TimingLog(folder / LOG) as log:
            for event in self.events:
                log.write(event)
        return folder

    def _build(self):
        graph, nodes, ends, layer = Graph(self.name), [], [], 0
        x = start = graph.input("x", ("tokens", WIDTH))
        weight = graph.stored_weight("w", (WIDTH, WIDTH), "f32", "0" * 64)
        for worker in self.workers:
            first = graph.node_count()
            if self.is_parallel:
                x = graph.apply("add", *ends) if worker is self.workers[-1] else start
            for own in range(worker.layers):
                if worker.host_ns and own == worker.layers // 2:
                    x = graph.apply("softmax", x, name="on_host", layer=layer, domain="cpu_host")
                x = graph.apply("matmul", x, weight, name=f"{self.name}.{layer}", layer=layer)
                layer += 1
            ends.append(x)
            nodes.append(graph.nodes[first:])
        return graph, nodes

    def _placed(self):
        stages = [
            StagePlacement(
                stage=stage,
                worker=worker.name,
                device=f"card of {worker.name}",
                hardware=HardwareInfo(bandwidth_gbps=10),
                layers=(nodes[-1].layer_index + 1 - worker.layers, nodes[-1].layer_index),
                batches=[[node.id] for node in nodes],
                weight_bytes=worker.layers * LAYER_BYTES,
            )
            for stage, (worker, nodes) in enumerate(zip(self.workers, self._nodes, strict=True))
        ]
        return Placed(program=1, graph=self.name, stages=stages, load_ns=10**9 + self.seed)

    def _recorded(self, stage):
        dispatches = [
            DispatchInfo(
                kernel=node.op,
                domain=node.domain,
                nodes=[node.id],
                workgroups=(256, 1, 1),
                peak_gflops=100,
            )
            for node in self._nodes[stage]
        ]
        return Recorded(program=1, stage=stage, recording=0, dispatches=dispatches, launch_ns=US)

    def _awaited(self, step, stage):
        """When the last message from another stage arrives, and the fields that name it."""
        last, link_ns = len(self.workers) - 1, self.workers[stage].link_ns
        if self.is_parallel:
            sources = range(last) if stage == last else ()
        elif stage:
            sources = [stage - 1]
        elif last and step >= self.streams:
            fed_by = step - self.streams
            return self._finished[fed_by, last] + link_ns, {"fed_by": fed_by}
        else:
            sources = ()
        source = max(sources, key=lambda source: self._finished[step, source], default=None)
        return (
            (0, {})
            if source is None
            else (self._finished[step, source] + link_ns, {"source": source})
        )

    def _stage(self, step, stage, issued):
        worker, is_sampled = self.workers[stage], step % 4 == 0
        received, (arrived, cause) = issued + worker.control_ns, self._awaited(step, stage)
        received += self._random.randint(0, worker.asleep_ns) * (step % 8 > 0)
        arrived += self._random.randint(0, worker.asleep_ns) * (step % 8 > 0)
        started = now = max(received, arrived, self._launched.get(stage, 0)) + QUEUE
        layer_ns = round(worker.layer_ns * (1 + self._random.uniform(-self.noise, self.noise)))
        halves = [worker.layers // 2, worker.layers - worker.layers // 2]
        runs = []
        for layers in halves if worker.host_ns else [worker.layers]:
            now += READ_BACK + worker.host_ns if runs else 0
            submitted = self._launched[stage] = now + LAUNCH
            began = max(submitted + GPU_LATENCY, self._gpu_free.get(stage, 0))
            ended = self._gpu_free[stage] = began + layers * layer_ns + is_sampled * STAMPS
            now = ended + GPU_LATENCY
            on_gpu = began + (stage + 1) * 10**18, ended + (stage + 1) * 10**18
            runs.append(GpuRun(worker.clock(submitted), *on_gpu, worker.clock(now)))
        finished = self._finished[step, stage] = now + READ_BACK
        times = {"matmul": layer_ns, "softmax": worker.host_ns, "add": 0}
        span = StageSpan(
            stage=stage,
            worker=worker.name,
            received_ns=worker.clock(received),
            arrived_ns=worker.clock(arrived) if cause else None,
            **cause,
            started_ns=worker.clock(started),
            submitted_ns=worker.clock(submitted),
            finished_ns=worker.clock(finished),
            reported_ns=worker.clock(finished + REPORT),
            gpu_runs=runs,
            gpu_ns=sum(run.ended_ns - run.began_ns for run in runs),
            host_ns=worker.host_ns,
            sent_tokens=stage == len(self.workers) - 1,
            # The first step fills the pipeline, as a cold one does.
            setup_ns=step == 0,
            recording=0 if is_sampled else None,
            dispatch_ns=[times[node.op] for node in self._nodes[stage]] if is_sampled else (),
        )
        return span, finished + REPORT + worker.control_ns
