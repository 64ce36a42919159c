"""Runs a language model, or any compute graph, across Vulkan GPUs.

The names in `__all__` are the public interface. Submodules are internal, and may change in any
release. The names are imported on first use, so that a worker process does not pay for them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lahar.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        api = import_module("lahar.api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module 'lahar' has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return [*globals(), *__getattr__("__all__")]
