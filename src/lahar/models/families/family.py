"""What sets one family of models apart from the others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lahar.models.checkpoint import Tensors
from lahar.models.config import Config
from lahar.models.decoder import Block, Prologue
from lahar.models.settings import Settings


def _unchanged(config: Config, _: Settings) -> Config:
    return config


@dataclass(frozen=True)
class Family:
    block: Block
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes where config.json is silent."""
    from_json: Callable[[Config, Settings], Config] = _unchanged
    """Completes the settings that all families share, from config.json."""
    from_gguf: Callable[[Config, Settings], Config] = _unchanged
    tensor_names: Mapping[str, str] = field(default_factory=dict)
    """GGUF's name for each tensor that is named otherwise than in Llama."""
    activations: tuple[str, ...] = ("silu", "swish")
    own_keys: tuple[str, ...] = ()
    """Settings that it reads itself, and that the shared readers would refuse or misread."""
    head_dim_key: str = "head_dim"
    has_partial_rope: bool = False
    arrange: Callable[[Tensors, Config], None] | None = None
    """Splits, converts or drops tensors, until they are those that `block` takes."""
    prologue: Prologue | None = None
    has_mtp: bool = False
    """Whether a block after the last layer is one that `mtp.py` describes."""
