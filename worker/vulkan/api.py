"""The `vulkan` package, or an error that says how to get its loader."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lahar.protocol.errors import DeviceError, LaharError
from lahar.protocol.system import GET_VULKAN_LOADER

try:
    import vulkan as vk
except OSError:
    raise LaharError(
        f"the Vulkan loader is not installed. {GET_VULKAN_LOADER}; or use --device cpu"
    ) from None

__all__ = ["check", "ffi", "lib", "translated", "vk"]

# The raw calls skip the wrapper's argument conversion, which costs more than most calls do.
ffi: Any = vk.ffi
lib: Any = vk.lib


@contextmanager
def translated(doing: str) -> Iterator[None]:
    try:
        yield
    except (vk.VkErrorOutOfDeviceMemory, vk.VkErrorOutOfHostMemory):
        raise LaharError(f"out of memory while {doing}") from None
    except vk.VkErrorDeviceLost:
        raise DeviceError(f"the GPU was lost while {doing}") from None
    except vk.VkError as error:
        raise LaharError(f"Vulkan failed while {doing}: {type(error).__name__}") from None


def check(result: int, doing: str) -> None:
    """Raises for a raw call's error code."""
    if result < 0:
        with translated(doing):
            raise vk.exception_codes.get(result, vk.VkErrorUnknown)
