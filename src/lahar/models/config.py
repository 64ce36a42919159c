"""A model's sizes and settings, whatever format they came in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from lahar.models.rope import Rope
from lahar.models.settings import Settings


@dataclass(frozen=True)
class Window:
    """Some layers attend only to the last `tokens` tokens."""

    tokens: int
    covers: Callable[[int], bool] = lambda _layer: True
    rope: Rope | None = None
    """Of those layers, if they have their own."""


@dataclass(frozen=True)
class Experts:
    count: int
    active: int
    renormalise: bool
    """Whether the active experts' shares are scaled to add up to one."""


@dataclass(frozen=True)
class Config:
    family: str
    layers: int
    hidden: int
    ffn: int | None
    """None where the tensors' shapes tell."""
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary_size: int
    context_length: int
    norm_eps: float
    rope: Rope
    rope_style: Literal["halves", "pairs"]
    window: Window | None = None
    experts: Experts | None = None
    attention_scale: float | None = None
    """Replaces 1 / sqrt(head_dim)."""
    embedding_scale: float | None = None
    gain_offset: float = 0
    """Added to each stored norm gain."""
    logit_cap: float | None = None
    own: object = None
    """Whatever else its family needs."""


def json_window(settings: Settings, covers: Callable[[int], bool]) -> Window | None:
    """The window in a config.json. `covers` is the family's rule where it lists no layers."""
    is_on = settings.get("use_sliding_window", bool, True) and settings.values.get("sliding_window")
    if not is_on:
        return None
    if "layer_types" not in settings:
        return Window(settings.count("sliding_window"), covers)
    kinds = settings.get("layer_types", list)
    is_known = all(kind in ("full_attention", "sliding_attention") for kind in kinds)
    if not is_known or len(kinds) != settings.count("num_hidden_layers"):
        raise settings.invalid("layer_types", "full_attention or sliding_attention for each layer")
    return Window(settings.count("sliding_window"), lambda i: kinds[i] == "sliding_attention")


def json_experts(settings: Settings, *, renormalise: bool) -> Experts:
    key = "num_experts" if "num_experts" in settings else "num_local_experts"
    return Experts(settings.count(key), settings.count("num_experts_per_tok"), renormalise)
