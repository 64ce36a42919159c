"""A Hugging Face config.json as a `Config`."""

from lahar.models.config import Config
from lahar.models.families import FAMILIES
from lahar.models.rope import json_rope
from lahar.models.settings import Settings
from lahar.protocol.errors import ModelError

_DEFAULTS = {"max_position_embeddings": 2048}


def text_settings(settings: Settings) -> Settings:
    """The language model's settings, with what transformers assumes for those left out."""
    if "quantization_config" in settings:
        raise ModelError(
            f"{settings.origin}: quantization_config is not supported; "
            "use the unquantised checkpoint, or a GGUF file"
        )
    if settings.values.get("model_type") == "gemma3":
        settings = settings.section("text_config").with_defaults({"model_type": "gemma3_text"})
    settings.expect("model_type", *FAMILIES)
    return settings.with_defaults(
        {**_DEFAULTS, **FAMILIES[settings.get("model_type", str)].defaults}
    )


def read_config(settings: Settings) -> Config:
    name = settings.get("model_type", str)
    family = FAMILIES[name]
    for key in ("hidden_act", "hidden_activation"):
        settings.expect(key, *family.activations)
    for flag in ("attention_bias", "mlp_bias", "rope_interleaved"):
        settings.expect(flag, False)
    hidden, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    head_dim = settings.count("head_dim", hidden // heads)
    rope = json_rope(_rope_settings(settings), head_dim)
    config = Config(
        family=name,
        layers=settings.count("num_hidden_layers"),
        hidden=hidden,
        ffn=settings.count("intermediate_size"),
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", heads),
        head_dim=head_dim,
        vocabulary_size=settings.count("vocab_size"),
        context_length=max(settings.count("max_position_embeddings"), rope.reach),
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        rope=rope,
        rope_style="halves",
    )
    return family.from_json(config, settings)


def _rope_settings(settings: Settings) -> Settings:
    """transformers 4 writes rope_theta and rope_scaling. 5 gathers them in rope_parameters, by
    kind of layer where those differ."""
    gathered = settings.section("rope_parameters")
    if "full_attention" in gathered:
        gathered = gathered.section("full_attention")
    if (scaling := settings.section("rope_scaling")).values:
        # The older section wins, and may call its type "type".
        return scaling.with_defaults({**settings.values, **gathered.values, "rope_type": None})
    return gathered.with_defaults(settings.values)
