"""The model families."""

from collections.abc import Mapping

from lahar.models.families import (
    deepseek,
    gemma3,
    gemma4,
    gpt_oss,
    llama,
    mistral,
    mixtral,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_moe,
    qwen35,
)
from lahar.models.families.family import Family

FAMILIES: Mapping[str, Family] = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "ministral": mistral.FAMILY,
    "mixtral": mixtral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen2_moe": qwen2_moe.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "gemma4_text": gemma4.FAMILY,
    "qwen3_5_text": qwen35.FAMILY,
    "qwen3_5_moe_text": qwen35.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "glm4_moe_lite": deepseek.FAMILY,
    "deepseek_v3": deepseek.FAMILY,
}
"""By the model_type in config.json."""

MULTIMODAL: Mapping[str, str] = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
"""The family of the text model that such a config.json nests, unless that names another."""

ARCHITECTURES: Mapping[str, str] = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen2moe": "qwen2_moe",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "llama",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "gpt-oss": "gpt_oss",
    "deepseek2": "deepseek_v3",
}
"""The family of each GGUF architecture. Mistral and Mixtral are stored as llama."""
