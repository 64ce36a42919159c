"""Mistral: Llama, with a sliding window in some releases."""

from dataclasses import replace

from lahar.models.config import Config, json_window
from lahar.models.families import llama
from lahar.models.families.family import Family
from lahar.models.settings import Settings


def from_json(config: Config, settings: Settings) -> Config:
    return replace(config, window=json_window(settings, lambda _layer: True))


FAMILY = Family(
    llama.block,
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096},
    from_json=from_json,
)
