import os
import signal

import hypothesis
import pytest

from support.commands import no_process_left
from support.models import tiny_checkpoint

pytest_plugins = ["support.tiers", "support.validation"]

# A script that starts the tests with `&` has them ignore SIGINT, which children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=60,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.register_profile("thorough", max_examples=2000, deadline=None)
hypothesis.settings.load_profile("thorough" if os.environ.get("LAHAR_THOROUGH") else "quick")


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAHAR_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _no_process_is_left():
    """Fixtures of a wider scope have started theirs by now."""
    with no_process_left():
        yield


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("models") / "tiny")
