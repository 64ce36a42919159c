import pytest

from support.commands import Services


@pytest.fixture
def services(tmp_path):
    with Services(tmp_path) as services:
        yield services
