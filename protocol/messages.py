"""Every message on the wire.

Clients speak of a `program`, a loaded graph. Workers speak of an `epoch`, one placement of a
program, and drop messages of epochs that they do not hold.
"""

from typing import Annotated, Literal, NamedTuple, TypeAlias

from pydantic import Field, InstanceOf

from lahar.protocol.addresses import Address
from lahar.protocol.graph import Buffer, HardwareInfo, Node
from lahar.protocol.graph.document import GraphDocument
from lahar.protocol.measures import LinkSpeed, Speeds
from lahar.protocol.offload import Offload
from lahar.protocol.status import ClusterStatus
from lahar.protocol.steps import Limits, Run, Sampling, TokenId
from lahar.protocol.timing import Placed, Recorded, RequestTimes, StageSpan, TimingEvent
from lahar.protocol.values import Array, Count, Frozen, Name, Positive
from lahar.protocol.weight_files import Stamp

MAX_ADDRESSES = 32
HEARTBEAT_SECONDS = 0.5
PIECES_IN_FLIGHT = 4
SAME_WORKER = "ipc:///"
"""The address of a route that stays on its worker."""

Arrays: TypeAlias = dict[str, InstanceOf[Array]]
FinishReason: TypeAlias = Literal["stop", "length"]


class Message(Frozen):
    """The base of everything that `codec` carries."""


# From a client


class Request(Message):
    request: Count


class Load(Request):
    graph: GraphDocument
    context: Positive
    sequences: Annotated[int, Field(gt=0, le=1024)]
    step_tokens: Positive | None
    wants_timing: bool
    served: bool = False
    """Any client may attach to it. Its context and KV pool shrink to fit the free memory."""
    kv_tokens: Positive | None = None
    """The size of the KV pool, in place of room for every sequence."""
    is_context_fixed: bool = False
    """A served model's context does not shrink."""
    takes_turns: bool = False
    """Other models are served too, and it may have to give way to them."""
    warms_up: bool = False
    """Loading takes longer, so that no stream has to wait for a compile."""
    shared: bool = False
    """Other clients may attach to it by the graph's name, and run steps."""


class Attach(Request):
    """Asks to use a served model or a shared graph. The reply is `Loaded`."""

    model: Name | None = None
    """By default, the first. A scheduler that serves only one takes any name."""
    graph: Name | None = None
    """In place of a model."""
    wants_timing: bool = False


class RunStep(Request):
    program: Count
    inputs: Arrays
    outputs: tuple[Name, ...] | None
    sampled: Count
    lengths: Annotated[tuple[Positive, ...], Field(min_length=1, max_length=1024)] | None = None
    """The tokens are those of several new sequences, which end with the step."""


class Reset(Request):
    program: Count


class Generate(Request):
    program: Count
    prompt: InstanceOf[Array]
    """As i32. Checking a list of a long prompt's ids would hold up every other stream."""
    max_tokens: Positive
    stop_tokens: tuple[TokenId, ...]
    sampling: Sampling
    logprobs: Count | None = None
    allowed: InstanceOf[Array] | None = None
    """A mask on the first token. Each later one then waits for an `Allow`."""
    min_tokens: Count = 0
    echo: bool = False
    """The prompt's tokens, from its second, come back before the answer's."""
    speculates: bool = True
    prediction: InstanceOf[Array] | None = None
    """A guess at the answer, as i32."""


class Allow(Request):
    """Masks the next token of the earlier request with this number. Only a failure has a reply."""

    program: Count
    allowed: InstanceOf[Array]


class Cancel(Request):
    """Ends the earlier request with this number, or unloads what it loaded. It has no reply."""


class GetStatus(Request):
    pass


class GetSurvey(Request):
    pass


class Drain(Request):
    """Moves a worker's stages to the others, and ends it."""

    worker: Name


class Follow(Request):
    """Asks for this many more timing events, of any program. It lasts until it is cancelled."""

    credit: Annotated[int, Field(gt=0, le=4096)]


# To a client


class Reply(Message):
    request: Count


class Loading(Reply):
    done_bytes: Count
    total_bytes: Count


class Loaded(Reply):
    placed: Placed
    limits: Limits
    recorded: tuple[Recorded, ...] = ()
    """For a client that wants timing: the events that came before it attached."""
    inputs: tuple[Buffer, ...] = ()


class StepResult(Reply):
    outputs: Arrays


class Logprobs(NamedTuple):
    """Natural logarithms of the model's own probabilities, before any sampling setting."""

    chosen: float
    top: tuple[tuple[int, float], ...]
    """The likeliest token ids, each with its log-probability."""


class Committed(NamedTuple):
    request: Count
    token: int
    finish: FinishReason | None
    cached_tokens: Count
    logprobs: Logprobs | None
    predicted_tokens: Count = 0
    times: RequestTimes | None = None
    """With the first token, the last, and the first after a pause."""


class Tokens(Message):
    """What one step sampled for one client."""

    items: tuple[Committed, ...]


class Done(Reply):
    pass


class Status(Reply):
    cluster: ClusterStatus


class Failed(Message):
    request: Count | None
    """None if the message was too damaged to tell, or came from a worker."""
    reason: str
    blames_graph: bool = False


class Lost(Message):
    """The program that `request` loaded is gone, and with it every request to it."""

    request: Count
    reason: str


class Interrupted(Message):
    """The program that `request` loaded has lost its workers. Its requests wait."""

    request: Count
    reason: str


class Moved(Message):
    """It runs again."""

    request: Count
    placed: Placed
    limits: Limits


class Timed(Message):
    event: TimingEvent


class Followed(Reply):
    event: TimingEvent
    dropped: Count
    """Events that this follower has missed so far, for want of credit."""


# Between a worker and the scheduler


class DeviceReport(Frozen):
    name: Name
    uuid: Name
    """Workers with one uuid share one memory."""
    is_host: bool
    uses_host_memory: bool = False
    free_bytes: Count
    max_buffer_bytes: Count
    """The limit on any one buffer but a matrix, which can be sliced."""
    hardware: HardwareInfo
    bus_gbps: Annotated[float, Field(ge=0)] = 0
    """How fast its kernels read the host's memory. 0 if weights cannot be offloaded to it."""
    free_host_bytes: Count = 0
    """How much of that memory they may take."""
    machine: str = ""
    """Workers on one machine share that memory."""


class Register(Message):
    name: Name
    pid: int
    incarnation: Name
    """Tells this process from any other of its name."""
    addresses: Annotated[tuple[Address, ...], Field(min_length=1, max_length=MAX_ADDRESSES)]
    """Where other workers may reach it."""
    device: DeviceReport
    speeds: Speeds | None = None
    max_memory: Count | None
    max_host_memory: Count | None = None
    runs_custom: bool = False
    reads_files: bool = False
    """Only a worker that its scheduler started does, as it can trust the paths."""

    @property
    def memory_bytes(self) -> int:
        return min(self.device.free_bytes, self.max_memory or self.device.free_bytes)


class Heartbeat(Message):
    """Travels on a connection of its own, so it never queues behind data."""

    name: Name
    incarnation: Name


class Ping(Message):
    """A send fails once a peer's connection is gone, which is how the scheduler finds out."""


class Welcome(Message):
    patience_s: float
    """How long a link to another worker may be silent."""


class Dismiss(Message):
    """The worker is drained, and must end."""


class MeasureLink(Message):
    target: Name | None
    """A worker's incarnation, or None for the scheduler."""
    addresses: tuple[Address, ...]


class LinkMeasured(Message):
    target: Name | None
    result: LinkSpeed | Annotated[str, Field(max_length=4096)]
    """Or why there is no link."""


class Rejoin(Message):
    """The scheduler has given up on this worker, which must drop its stages and register again."""


class Route(Frozen):
    """Buffers for a later stage. A declared dependency makes a route with none."""

    stage: Count
    address: Address
    buffers: tuple[Name, ...]
    narrow_from_bytes: Count | None = None
    """An f32 array of this size or more is sent in 16 bits."""


class StageMessage(Message):
    epoch: Count
    stage: Count


class BeginStage(StageMessage):
    batch_count: Count
    limits: Limits
    sources: tuple[Count, ...]
    """The stages whose activations each step waits for."""
    routes: tuple[Route, ...]
    feed: Route | None
    """On the stage that samples: the stage that embeds the tokens."""
    is_from_client: bool
    """Whether the weights are. Then even the scheduler's own worker checks them."""
    offload: Offload = Offload()
    warm_outputs: tuple[str, ...] = ()
    """If the stage is to prepare its steps ahead of time, all the outputs that they may ask for."""


class WantBatches(StageMessage):
    first: Count
    count: Annotated[int, Field(gt=0, le=64)]


class NodeBatch(StageMessage):
    nodes: tuple[Node, ...]
    buffers: tuple[Buffer, ...]


class WantWeight(StageMessage):
    """Credit for one piece of a weight. The scheduler answers it, or passes it to the client."""

    sha256: str
    offset: Count
    size: Count


class WeightData(StageMessage):
    data: InstanceOf[Array]


class WeightInFile(StageMessage):
    """In place of `WeightData`, for a model that the scheduler's own command line named."""

    path: bytes
    stamp: Stamp
    """Of the version that was hashed."""
    offset: Count


class WeightCached(StageMessage):
    """The worker had this weight, which counts as progress."""

    size: Count


class StageReady(StageMessage):
    pass


class StageFailed(StageMessage):
    reason: str
    blames_file: bool = False
    """Whether a model's file changed under it, which is no fault of the worker's."""


class LinkBroken(StageMessage):
    """The stage has ended, as messages to this address may be lost."""

    address: Address


class DropStage(StageMessage):
    pass


class Step(StageMessage):
    step: Count
    runs: tuple[Run, ...]
    inputs: Arrays
    outputs: tuple[Name, ...]
    """Those of the stage's outputs that the scheduler wants."""
    fed_input: Name | None = None
    """The input in which a negative id names a token that an earlier step samples."""


class Masks(StageMessage):
    """For the stage that samples a step whose runs await masks."""

    step: Count
    allowed: dict[Count, InstanceOf[Array]]
    """By the index of the run. One whose sequence has ended gets none."""


class Drawn(StageMessage):
    """A step's outputs but for its drafts, from a stage whose later steps may name those."""

    step: Count
    outputs: Arrays


class StageDone(StageMessage):
    step: Count
    outputs: Arrays
    span: StageSpan
    recorded: Recorded | None = None


# Between workers


class Activations(StageMessage):
    step: Count
    source: Count
    arrays: Arrays
    scales: Arrays = Field(default_factory=dict)
    """For those that were narrowed."""


class Sampled(StageMessage):
    step: Count
    tokens: tuple[int, ...]


class Echo(Message):
    padding: InstanceOf[Array] | None = None


class Echoed(Message):
    incarnation: Name | None


class Survey(Reply):
    """All that the planner knows. The served model's memory counts as free."""

    workers: tuple[Register, ...]
    used_bytes: dict[Name, Count]
    used_host_bytes: dict[Name, Count]
    links: tuple[tuple[Name, Name | None, LinkSpeed | str], ...]
    settings: str
    """Those of the scheduler's config that bear on a plan, as JSON."""


MESSAGE_TYPES: tuple[type[Message], ...] = (
    *(Load, RunStep, Reset, Attach, Generate, Allow, Cancel, GetStatus, GetSurvey, Drain, Follow),
    *(Loading, Loaded, StepResult, Tokens, Done, Status, Survey, Failed, Lost, Interrupted, Moved),
    *(Timed, Followed, Register, Welcome, Heartbeat, Ping, Rejoin, Dismiss),
    *(MeasureLink, LinkMeasured, Echo, Echoed),
    *(BeginStage, WantBatches, NodeBatch, WantWeight, WeightData, WeightInFile, WeightCached),
    *(StageReady, StageFailed, LinkBroken, DropStage, Step, Masks, Drawn, StageDone),
    *(Activations, Sampled),
)
