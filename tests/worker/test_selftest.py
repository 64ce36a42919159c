import pytest
import trio

from lahar.protocol.errors import DeviceError
from lahar.protocol.paths import cache_dir
from lahar.worker.kernels.dispatch import Dispatch
from lahar.worker.kernels.tuning import Tuner
from lahar.worker.selftest import self_test
from lahar.worker.vulkan.commands import Copy
from support.gpu import narrowed


@pytest.mark.parametrize("arithmetic", ["float", "int8"])
def test_a_sound_device_passes(gpu, arithmetic):
    trio.run(self_test, narrowed(gpu, int8_dot=arithmetic == "int8"))


def test_it_spends_no_time_on_tuning(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("LAHAR_CACHE", str(tmp_path))
    gpu.tuner = Tuner(gpu.device.info)
    gpu.tuner.measures = True
    trio.run(self_test, gpu)
    assert not (cache_dir() / "winners").exists()


def test_a_fault_in_any_one_kernel_is_caught(gpu, monkeypatch):
    gpu = narrowed(gpu, int8_dot=True)
    command, seen, broken = Dispatch.command, set(), None

    def faulty(dispatch, place):
        name, sound = dispatch.info().kernel, command(dispatch, place)
        seen.add(name)
        if name != broken:
            return sound
        source, target = max(sound.reads, key=lambda region: region.size), sound.writes[-1]
        target = sound.bindings.get("result", target)
        size = min(source.size, target.size)
        return Copy(source.part(0, size), target.part(0, size))

    monkeypatch.setattr(Dispatch, "command", faulty)
    trio.run(self_test, gpu)
    assert len(seen) >= 7
    for broken in sorted(seen):  # noqa: B007
        with pytest.raises(DeviceError, match=r"self-test.*differs from NumPy"):
            trio.run(self_test, gpu)
