"""The public interface, which `lahar` offers as its own names."""

from lahar.local import local_cluster
from lahar.models import Model, TextStream, Tokenizer
from lahar.protocol.client.asynchronous import (
    AsyncClient,
    AsyncGeneration,
    AsyncProgram,
    connect_async,
)
from lahar.protocol.client.blocking import Client, Generation, Program, TimingFeed, connect
from lahar.protocol.client.feed import AsyncTimingFeed
from lahar.protocol.errors import GraphError, LaharError, ModelError
from lahar.protocol.graph import (
    BottleneckKind,
    Buffer,
    BufferKind,
    CriticalPathNode,
    Edge,
    ExecDomain,
    Graph,
    GraphAnalysis,
    HardwareInfo,
    Hotspot,
    Node,
    NodeAnalysis,
    OpCost,
    OpCount,
    OpType,
    TensorType,
)
from lahar.protocol.messages import Logprobs
from lahar.protocol.status import ClusterStatus, LinkStatus, ServingStatus, WorkerStatus
from lahar.protocol.steps import Sampling
from lahar.protocol.timing import (
    DispatchInfo,
    Placed,
    Recorded,
    StagePlacement,
    StageSpan,
    StepTimed,
    TimingEvent,
)
from lahar.scheduler.reports.timings import timing_report

__all__ = [
    "AsyncClient",
    "AsyncGeneration",
    "AsyncProgram",
    "AsyncTimingFeed",
    "BottleneckKind",
    "Buffer",
    "BufferKind",
    "Client",
    "ClusterStatus",
    "CriticalPathNode",
    "DispatchInfo",
    "Edge",
    "ExecDomain",
    "Generation",
    "Graph",
    "GraphAnalysis",
    "GraphError",
    "HardwareInfo",
    "Hotspot",
    "LaharError",
    "LinkStatus",
    "Logprobs",
    "Model",
    "ModelError",
    "Node",
    "NodeAnalysis",
    "OpCost",
    "OpCount",
    "OpType",
    "Placed",
    "Program",
    "Recorded",
    "Sampling",
    "ServingStatus",
    "StagePlacement",
    "StageSpan",
    "StepTimed",
    "TensorType",
    "TextStream",
    "TimingEvent",
    "TimingFeed",
    "Tokenizer",
    "WorkerStatus",
    "connect",
    "connect_async",
    "local_cluster",
    "timing_report",
]
