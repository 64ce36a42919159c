"""Nodes, and the vocabulary that describes them."""

from enum import StrEnum
from typing import Annotated, Literal, Self, TypeAlias

import numpy as np
from pydantic import BeforeValidator, Field

from lahar.protocol.graph.buffers import Extents
from lahar.protocol.graph.sizes import value_of
from lahar.protocol.values import Count, Frozen, Name, Positive

MAX_SPIRV_BYTES = 2**20
MAX_WORKGROUPS = 65535
MAX_CUSTOM_BINDINGS = 12


def _as_builtin(value: object) -> object:
    """Pydantic would take a NumPy integer for a float."""
    return value.item() if isinstance(value, np.generic) else value


_Sizes: TypeAlias = Annotated[
    tuple[Annotated[int | Name, BeforeValidator(_as_builtin)], ...], Field(max_length=16)
]
Param: TypeAlias = Annotated[int | float | Name | _Sizes, BeforeValidator(_as_builtin)]
"""Text within a tuple is a formula of named dimensions."""
_Number: TypeAlias = Annotated[int | float, BeforeValidator(_as_builtin)]
_Groups: TypeAlias = Annotated[int, Field(gt=0, le=MAX_WORKGROUPS)] | Literal["tokens", "sampled"]
_Binding: TypeAlias = Annotated[int, Field(ge=0, lt=MAX_CUSTOM_BINDINGS)]


class ExecDomain(StrEnum):
    """Where a node runs: as a dispatch, as a copy on the GPU, or in NumPy."""

    GPU_COMPUTE = "gpu_compute"
    GPU_TRANSFER = "gpu_transfer"
    CPU_HOST = "cpu_host"


class OpType(StrEnum):
    MATMUL = "matmul"
    DMMV = "dmmv"
    RMS_NORM_MUL = "rms_norm_mul"
    SWIGLU = "swiglu"
    GEGLU = "geglu"
    SIGMOID_MUL = "sigmoid_mul"
    ROPE = "rope"
    SOFTMAX = "softmax"
    SOFTMAX_TOPK = "softmax_topk"
    FLASH_ATTN = "flash_attn"
    KV_CACHE_WRITE = "kv_cache_write"
    KV_CACHE_READ = "kv_cache_read"
    TQ_COMPRESS_KEYS = "tq_compress_keys"
    TQ_COMPRESS_VALUES = "tq_compress_values"
    TQ_ATTENTION = "tq_attention"
    TQ_DECOMPRESS_VALUES = "tq_decompress_values"
    MOE_GATE = "moe_gate"
    MOE_GATHER = "moe_gather"
    CAUSAL_CONV = "causal_conv"
    GATED_DELTA = "gated_delta"
    HEAD_MATMUL = "head_matmul"
    SIGMOID_TOPK = "sigmoid_topk"
    MUL = "mul"
    SOFT_CAP = "soft_cap"
    SLICE = "slice"
    ADD = "add"
    COPY = "copy"
    EMBED = "embed"
    SELECT_ROWS = "select_rows"
    SAMPLE = "sample"
    TOP_LOGPROBS = "top_logprobs"
    DRAFT_TOKENS = "draft_tokens"
    DRAFT_LOOP = "draft_loop"
    CUSTOM = "custom"
    ELEMENTWISE = "elementwise"
    RESHAPE = "reshape"
    TRANSPOSE = "transpose"
    STRIDED_SLICE = "strided_slice"
    EXPAND = "expand"
    CONCAT = "concat"
    PAD = "pad"
    GATHER = "gather"
    ARANGE = "arange"
    REDUCE = "reduce"
    LAYER_NORM = "layer_norm"
    BATCHED_MATMUL = "batched_matmul"
    SELF_ATTENTION = "self_attention"
    CONV = "conv"
    POOL = "pool"


class OpCost(Frozen):
    """What one run of a node moves and computes."""

    read_bytes: Count = 0
    write_bytes: Count = 0
    weight_bytes: Count = 0
    flops: Count = 0

    @property
    def total_bytes(self) -> int:
        return self.read_bytes + self.write_bytes + self.weight_bytes


class HardwareInfo(Frozen):
    """The device that static analysis assumes. Zero means unknown."""

    bandwidth_gbps: Annotated[float, Field(ge=0)] = 0
    compute_units: Count = 0
    wave_size: Count = 0
    preferred_workgroup_size: Count = 0


class CustomKernel(Frozen):
    """A user's compute shader, and how a `custom` node dispatches it."""

    spirv: Annotated[str, Field(max_length=-(-MAX_SPIRV_BYTES // 3) * 4, repr=False)]
    """In base64."""
    entry_point: Name = "main"
    workgroups: tuple[_Groups, _Groups, _Groups]
    bindings: Annotated[tuple[_Binding, ...], Field(max_length=MAX_CUSTOM_BINDINGS)]
    """Of the operands, and then of the result."""
    push: Annotated[tuple[_Number, ...], Field(max_length=32)] = ()
    constants: dict[Count, _Number] = Field(default_factory=dict, max_length=256)

    def sized(self, extents: Extents) -> tuple[int, int, int]:
        x, y, z = (extents[size] if isinstance(size, str) else size for size in self.workgroups)
        return x, y, z


class Node(Frozen):
    """One op. `inputs` and `outputs` name buffers."""

    id: Count
    name: Name
    op: OpType
    inputs: tuple[Name, ...] = ()
    outputs: tuple[Name, ...] = ()
    params: dict[Name, Param] = Field(default_factory=dict)
    kernel: CustomKernel | None = None
    domain: ExecDomain = ExecDomain.GPU_COMPUTE
    layer_index: Count | None = None
    depends_on: tuple[Count, ...] = ()
    """Declared dependencies. Those that the buffers imply need no entry."""
    requires_host_sync: bool = False
    workgroups: tuple[Count, Count, Count] | None = None
    """For analysis only, like `cost`: workers size their own dispatches. None means inferred."""
    threads_per_workgroup: Positive = 64
    cost: OpCost | None = None
    note: Annotated[str, Field(max_length=4096)] | None = None

    def at(self, sizes: Extents) -> Self:
        """With numbers for the named dimensions in its parameters."""
        tuples = {
            name: tuple(value_of(size, sizes) for size in value)
            for name, value in self.params.items()
            if isinstance(value, tuple)
        }
        return self.model_copy(update={"params": self.params | tuples}) if tuples else self

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op})"


class Edge(Frozen):
    """`to_id` runs after `from_id`."""

    from_id: Count
    to_id: Count
