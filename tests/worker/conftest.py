from contextlib import ExitStack

import pytest

from lahar.worker.gpu.backend import open_gpu
from lahar.worker.vulkan.info import choose_device
from support.gpu import narrowed


@pytest.fixture(scope="session")
def _open_gpu(_private_cache):
    """These kernels do little work, so lavapipe is told not to spend time optimising them."""
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GALLIVM_PERF", "nopt")
            gpu = stack.enter_context(open_gpu(lambda devices: choose_device(devices, "auto")))
        yield gpu


@pytest.fixture
def gpu(_open_gpu):
    """The device as it is, except that it takes each problem's first variant."""
    yield narrowed(_open_gpu)
    assert _open_gpu.device.memory.used_bytes == 0


@pytest.fixture
def float_gpu(gpu):
    """All arithmetic is f32."""
    return narrowed(gpu, int8_dot=False, tile=0)


@pytest.fixture
def wide_gpu(float_gpu):
    """Gives lavapipe a real GPU's workgroup sizes, which it compiles and runs slowly."""
    return narrowed(float_gpu, kind="discrete")


@pytest.fixture
def plain_gpu(wide_gpu):
    """Takes long runs of tokens together, as a real GPU without cooperative matrices does."""
    return narrowed(wide_gpu, max_threads=256)


@pytest.fixture
def int8_gpu(float_gpu):
    """Every Vulkan 1.3 device has the int8 dot product, accelerated or not."""
    return narrowed(float_gpu, int8_dot=True)


@pytest.fixture
def tile_gpu(gpu):
    if not gpu.device.info.tile:
        pytest.skip("the device has no cooperative matrices")
    return narrowed(gpu, int8_dot=False, fragments=False)


@pytest.fixture
def fragment_gpu(gpu):
    if not gpu.device.info.fragments:
        pytest.skip("the device has no 16 x 8 x 16 cooperative matrices")
    return narrowed(gpu, int8_dot=False)
