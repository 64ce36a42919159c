import pytest


@pytest.fixture(autouse=True, scope="module")
def _digests_stay_out_of_the_users_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAHAR_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
