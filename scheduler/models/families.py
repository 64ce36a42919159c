"""The model families, by the name that config.json and GGUF give them."""

from collections.abc import Callable, Mapping

from lahar.protocol.graph import Graph
from lahar.scheduler.models import llama
from lahar.scheduler.models.builder import Builder

FAMILIES: Mapping[str, Callable[[Builder], Graph]] = {"llama": llama.build}
