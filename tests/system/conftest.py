import pytest

from support.commands import Services
from support.models import smollm2_gguf


@pytest.fixture
def services(tmp_path):
    with Services(tmp_path) as services:
        yield services


@pytest.fixture(scope="session")
def smollm2_f16(tmp_path_factory):
    path = smollm2_gguf(tmp_path_factory.mktemp("smollm2") / "smollm2-F16.gguf")
    yield path
    path.unlink()
