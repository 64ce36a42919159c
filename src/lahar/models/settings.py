"""Typed access to a checkpoint's key-value settings, whether JSON or GGUF metadata."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from lahar.models.files import parse_object, read_text
from lahar.protocol.errors import ModelError

_T = TypeVar("_T")


@dataclass(frozen=True)
class Settings:
    """A null counts as absent, and a key without a default is required."""

    origin: Path
    values: Mapping[str, Any]

    @classmethod
    def from_json(cls, path: Path, *, optional: bool = False) -> Self:
        if optional and not path.exists():
            return cls(path, {})
        return cls(path, parse_object(read_text(path), str(path)))

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        value = self._lookup(key, default)
        if not isinstance(value, kind):
            raise self.invalid(key, f"of type {kind.__name__}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self._lookup(key, default)
        if type(value) is not int or not 0 < value < 2**31:
            raise self.invalid(key, "a positive 32-bit integer")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._lookup(key, default)
        if type(value) not in (int, float) or not 0 < value < 2**127:
            raise self.invalid(key, "a positive number")
        return float(value)

    def section(self, key: str) -> "Settings":
        """The object under `key`, which is empty if absent."""
        return Settings(self.origin, self.get(key, dict, {}))

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        """A null is kept: it switches off what a default would switch on."""
        return Settings(self.origin, {**defaults, **self.values})

    def under(self, prefix: str) -> "Settings":
        """Those that begin with the prefix, without it."""
        found = {k.removeprefix(prefix): v for k, v in self.values.items() if k.startswith(prefix)}
        return Settings(self.origin, found)

    def without(self, keys: Iterable[str]) -> "Settings":
        return Settings(self.origin, {**self.values, **dict.fromkeys(keys)})

    def expect(self, key: str, *supported: str | float) -> None:
        """Refuses a setting that is present with any other value."""
        if key in self and self.values[key] not in supported:
            raise ModelError(
                f"{self.origin}: {key} = {reprlib.repr(self.values[key])} is not supported; "
                f"Lahar supports {', '.join(map(repr, supported))}"
            )

    def invalid(self, key: str, wanted: str) -> ModelError:
        found = reprlib.repr(self.values.get(key))
        return ModelError(f"{self.origin}: {key} must be {wanted}, not {found}")

    def _lookup(self, key: str, default: object) -> Any:
        if key not in self and default is None:
            raise ModelError(f"{self.origin} does not set {key}")
        return self.values[key] if key in self else default
