"""A pytest plugin that runs tests under the Vulkan validation layer, if it is installed.

The layer is turned on through the environment, so child processes inherit it, and a test fails if
any process reports a message while it runs. LAHAR_REQUIRE_VALIDATION=1 makes a missing layer an
error, and LAHAR_SKIP_VALIDATION=1 leaves the layer off.
"""

import os
import select
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

LAYER = "VK_LAYER_KHRONOS_validation"

_MAX_SHOWN = 6000
_LOG = pytest.StashKey()

# Layers that lack `validate_sync` read `enables`.
_SETTINGS = """\
khronos_validation.debug_action = VK_DBG_LAYER_ACTION_LOG_MSG
khronos_validation.log_filename = {log}
khronos_validation.report_flags = error,warn
khronos_validation.duplicate_message_limit = 1000000
"""
_OLD_SYNC = """\
khronos_validation.enables = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
"""
_NEW_SYNC = """\
khronos_validation.validate_sync = true
khronos_validation.syncval_shader_accesses_heuristic = true
"""
_FIRST_WITH_VALIDATE_SYNC = 275
_FIRST_WITH_COOPERATIVE_MATRIX = 255

# In a process of its own, since the loader and the driver read the environment only once.
_PROBE = f"""
from lahar.worker.devices import list_devices
from lahar.worker.vulkan.api import vk
layers = [x for x in vk.vkEnumerateInstanceLayerProperties() if x.layerName == "{LAYER}"]
print(vk.VK_VERSION_PATCH(layers[0].specVersion), max(device.tile for device in list_devices()))
"""


class Log:
    """A named pipe. The layer would truncate a plain file each time that an instance starts."""

    def __init__(self, path):
        os.mkfifo(path)
        self._pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._lock = threading.Lock()
        self._text = bytearray()
        self._closing = False
        self._reader = threading.Thread(target=self._keep_draining, daemon=True)
        self._reader.start()

    def take(self):
        """What has been reported since the last call."""
        self._drain()
        with self._lock:
            text, self._text = self._text, bytearray()
        return text.decode(errors="replace").strip()

    def close(self):
        self._closing = True
        os.write(self._pipe, b"\n")
        self._reader.join()
        os.close(self._pipe)

    def _keep_draining(self):
        while not self._closing:
            select.select([self._pipe], [], [], 1)
            self._drain()

    def _drain(self):
        with self._lock:
            while select.select([self._pipe], [], [], 0)[0]:
                self._text += os.read(self._pipe, 2**16)


def _usable_layer():
    """The layer's patch version, or None and the reason."""
    environment = {k: v for k, v in os.environ.items() if k != "VK_INSTANCE_LAYERS"}
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, env=environment)
    if probe.returncode:
        return None, f"{LAYER} or a Vulkan driver is not installed"
    version, tile = map(int, probe.stdout.split()[-2:])
    if tile and version < _FIRST_WITH_COOPERATIVE_MATRIX:
        return None, f"{LAYER} is too old to know this device's cooperative matrices"
    return version, None


def pytest_configure(config):
    version, reason = None, "LAHAR_SKIP_VALIDATION is set"
    if os.environ.get("LAHAR_SKIP_VALIDATION") != "1":
        version, reason = _usable_layer()
    config.stash[_LOG] = reason
    if reason:
        if os.environ.get("LAHAR_REQUIRE_VALIDATION") == "1":
            raise pytest.UsageError(f"LAHAR_REQUIRE_VALIDATION is set, but {reason}")
        return
    folder = tempfile.TemporaryDirectory(prefix="lahar-validation-")
    config.add_cleanup(folder.cleanup)
    log, settings = Path(folder.name, "log"), Path(folder.name, "vk_layer_settings.txt")
    sync = _NEW_SYNC if version >= _FIRST_WITH_VALIDATE_SYNC else _OLD_SYNC
    settings.write_text(_SETTINGS.format(log=log) + sync)
    config.stash[_LOG] = Log(log)
    config.add_cleanup(config.stash[_LOG].close)
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.setenv("VK_INSTANCE_LAYERS", LAYER)
    patch.setenv("VK_LAYER_SETTINGS_PATH", str(settings))


def pytest_report_header(config):
    log = config.stash[_LOG]
    return f"Vulkan validation: {'on' if isinstance(log, Log) else f'off, as {log}'}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    log = item.config.stash[_LOG]
    if isinstance(log, Log) and (messages := log.take()[:_MAX_SHOWN]):
        if report.failed:
            report.sections.append(("Vulkan validation", messages))
        else:
            report.outcome, report.longrepr = "failed", f"Vulkan validation:\n{messages}"
    return report


@pytest.fixture
def validation_log(request):
    """For a test that provokes messages, and takes them."""
    log = request.config.stash[_LOG]
    if not isinstance(log, Log):
        pytest.skip(log)
    return log
