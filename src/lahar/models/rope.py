"""RoPE frequencies, and the ways in which models stretch them over a longer context."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lahar.models.settings import Settings
from lahar.protocol.errors import ModelError
from lahar.protocol.graph.cache_signatures import MAX_HEAD_DIM
from lahar.protocol.values import Array


@dataclass(frozen=True, eq=False)
class Rope:
    theta: float
    frequencies: Array
    """Radians per position for each pair in a head."""
    magnitude: float = 1
    """Multiplies both queries and keys."""
    reach: int = 0
    """The context that scaling is for, where a checkpoint may declare a shorter one."""

    @classmethod
    def plain(cls, theta: float, head_dim: int) -> Self:
        if head_dim % 8 or head_dim > MAX_HEAD_DIM:
            raise ModelError(
                f"attention heads of {head_dim} are not supported; "
                f"their size must be a multiple of 8, at most {MAX_HEAD_DIM}"
            )
        if theta <= 1:
            raise ModelError(f"the base of RoPE must be above 1, not {theta}")
        return cls(theta, np.power(theta, -np.arange(0, head_dim, 2) / head_dim))

    def slowed(self, factor: float | Array) -> Self:
        return replace(self, frequencies=self.frequencies / factor)

    def llama3(
        self, *, factor: float, trained_length: int, low_turns: float, high_turns: float
    ) -> Self:
        """Slows by `factor` the pairs that turn fewer than `low_turns` times in `trained_length`
        positions, keeps those that turn more than `high_turns` times, and blends the rest."""
        turns = self.frequencies * trained_length / (2 * np.pi)
        return self._blended(np.interp(turns, [low_turns, high_turns], [0, 1]), factor)

    def yarn(
        self,
        *,
        factor: float,
        trained_length: int,
        low_turns: float,
        high_turns: float,
        truncate: bool = True,
    ) -> Self:
        """As `llama3`, but it blends by a pair's index, and sharpens attention."""
        pairs = len(self.frequencies)

        def pair_with(turns: float) -> float:
            return pairs * math.log(trained_length / (2 * math.pi * turns), self.theta)

        first, last = max(pair_with(high_turns), 0), min(pair_with(low_turns), 2 * pairs - 1)
        if truncate:
            first, last = math.floor(first), math.ceil(last)
        kept = 1 - np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
        return replace(
            self._blended(kept, factor),
            magnitude=yarn_magnitude(factor),
            reach=min(int(factor * trained_length), 2**31 - 1),
        )

    def _blended(self, kept: Array, factor: float) -> Self:
        return replace(self, frequencies=self.frequencies * (kept + (1 - kept) / factor))


def yarn_magnitude(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def rope_settings(settings: Settings, layers: str = "full_attention") -> Settings:
    """A config.json, with its RoPE section laid over it.

    transformers 4 writes rope_theta and rope_scaling. 5 gathers them in rope_parameters, by kind of
    layer where those differ.
    """
    gathered = settings.section("rope_parameters")
    if layers in gathered:
        gathered = gathered.section(layers)
    if (scaling := settings.section("rope_scaling")).values:
        # The older section wins, and may call its type "type".
        return scaling.with_defaults({**settings.values, **gathered.values, "rope_type": None})
    return gathered.with_defaults(settings.values)


def json_rope(settings: Settings, head_dim: int) -> Rope:
    """From `rope_settings`."""
    type_key = "rope_type" if "rope_type" in settings else "type"
    settings.expect(type_key, "default", "linear", "llama3", "yarn", "proportional")
    theta, turned = (
        settings.number("rope_theta", 10_000),
        settings.number("partial_rotary_factor", 1),
    )
    if turned > 1:
        raise settings.invalid("partial_rotary_factor", "at most 1")
    if settings.values.get(type_key) == "proportional":
        rope, pairs = Rope.plain(theta, head_dim), np.arange(head_dim // 2)
        return rope.slowed(
            np.where(pairs < turned * head_dim // 2, settings.number("factor", 1), np.inf)
        )
    rope = Rope.plain(theta, int(head_dim * turned))
    length = settings.count("max_position_embeddings")
    trained_length = settings.count("original_max_position_embeddings", length)
    match settings.get(type_key, str, "default"):
        case "linear":
            return rope.slowed(settings.number("factor"))
        case "llama3":
            return rope.llama3(
                factor=settings.number("factor"),
                trained_length=trained_length,
                low_turns=settings.number("low_freq_factor"),
                high_turns=settings.number("high_freq_factor"),
            )
        case "yarn":
            rope = rope.yarn(
                factor=(factor := settings.number("factor", length / trained_length)),
                truncate=settings.get("truncate", bool, True),
                trained_length=trained_length,
                low_turns=settings.number("beta_slow", 1),
                high_turns=settings.number("beta_fast", 32),
            )
            if all(map(settings.values.get, keys := ("mscale", "mscale_all_dim"))):
                turning, whole = (yarn_magnitude(factor, settings.number(key)) for key in keys)
                rope = replace(rope, magnitude=turning / whole)
            return replace(rope, magnitude=settings.number("attention_factor", rope.magnitude))
    return rope
