import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lahar.worker.weight_cache import WeightCache

SIZES = {
    64 * name: 4096 * blocks for name, blocks in zip("abcdef", (1, 1, 2, 3, 5, 20), strict=True)
}


def load(folder, cap, names, *, finishes=True):
    """Returns those that were held."""
    with WeightCache(folder, cap) as cache:
        cache.reserve({name: SIZES[name] for name in names})
        for name in names:
            data = np.full(SIZES[name], ord(name[0]), np.uint8)
            if name in cache.held:
                assert np.array_equal(cache.read(name, 0, len(data)), data)
            elif finishes:
                cache.write(name, 0, data)
                cache.commit(name)
        assert sum(file.stat().st_size for file in folder.iterdir()) <= cap
        return cache.held


@given(
    st.integers(0, 12), st.lists(st.tuples(st.sets(st.sampled_from(list(SIZES))), st.booleans()))
)
def test_it_keeps_to_its_cap_and_a_repeated_load_keeps_what_it_had(blocks, loads):
    with tempfile.TemporaryDirectory() as parent:
        folder, cap = Path(parent) / "weights", 4096 * blocks
        for names, finishes in loads:
            load(folder, cap, sorted(names), finishes=finishes)
            files = {file.name for file in folder.iterdir()}
            assert files <= SIZES.keys()
            assert load(folder, cap, sorted(names)) == files & names
            if finishes and sum(SIZES[name] for name in names) <= cap:
                assert names <= files


def test_a_users_own_files_in_its_folder_are_left_alone(tmp_path):
    (tmp_path / "model.gguf").write_bytes(bytes(2**16))
    with WeightCache(tmp_path, 4096) as cache:
        cache.reserve(SIZES)
    assert [file.name for file in tmp_path.iterdir()] == ["model.gguf"]


def test_a_folder_that_cannot_be_written_costs_only_the_cache(tmp_path):
    (tmp_path / "file").touch()
    with WeightCache(tmp_path / "file" / "weights", 2**20) as cache:
        cache.reserve(SIZES)
        cache.write(64 * "a", 0, np.zeros(4096, np.uint8))
        cache.commit(64 * "a")
        assert (cache.held, cache.read(64 * "a", 0, 1)) == (set(), None)
