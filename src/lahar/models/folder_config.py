"""A Hugging Face config.json as a `Config`."""

from lahar.models.config import Config
from lahar.models.families import FAMILIES, MULTIMODAL
from lahar.models.rope import json_rope, rope_settings
from lahar.models.settings import Settings
from lahar.protocol.errors import ModelError

ENCODERS = ("bert", "roberta", "xlm-roberta")

_DEFAULTS = {"max_position_embeddings": 2048}
_INHERITED = ("quantization_config", "tie_word_embeddings")


def text_settings(settings: Settings) -> Settings:
    """The language model's settings, with what transformers assumes for those left out."""
    outer = settings
    if isinstance(kind := settings.values.get("model_type"), str) and kind in MULTIMODAL:
        inherited = {key: outer.values[key] for key in _INHERITED if key in outer}
        settings = outer.section("text_config")
        settings = settings.with_defaults({"model_type": MULTIMODAL[kind], **inherited})
    if kind in ENCODERS:
        raise ModelError(
            f"{settings.origin}: a {kind} model generates no text; "
            "`lahar serve` offers it at /v1/embeddings or /v1/rerank"
        )
    settings.expect("model_type", *FAMILIES)
    family = FAMILIES[settings.get("model_type", str)]
    if "quantization_config" in settings.without(family.own_keys):
        raise ModelError(
            f"{settings.origin}: quantization_config is not supported; "
            "use the unquantised checkpoint, or a GGUF file"
        )
    return settings.with_defaults({**_DEFAULTS, **family.defaults})


def read_config(whole: Settings) -> Config:
    family = FAMILIES[name := whole.get("model_type", str)]
    settings = whole.without(family.own_keys)
    for key in ("hidden_act", "hidden_activation"):
        settings.expect(key, *family.activations)
    for flag in ("attention_bias", "mlp_bias", "rope_interleaved"):
        settings.expect(flag, False)
    hidden, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    head_dim = settings.count(family.head_dim_key, hidden // heads)
    if not family.has_partial_rope:
        rope_settings(settings).expect("partial_rotary_factor", 1)
    rope = json_rope(rope_settings(settings), head_dim)
    config = Config(
        family=name,
        layers=settings.count("num_hidden_layers"),
        hidden=hidden,
        ffn=None if "intermediate_size" in family.own_keys else settings.count("intermediate_size"),
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", heads),
        head_dim=head_dim,
        vocabulary_size=settings.count("vocab_size"),
        context_length=max(settings.count("max_position_embeddings"), rope.reach),
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        rope=rope,
        rope_style="halves",
    )
    return family.from_json(config, whole)
