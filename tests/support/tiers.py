"""A pytest plugin that parts the tests that run all day from the rest.

`--tier=quick` leaves out the files below, and the tests that are marked `full` or `hub`.
`--tier=full` runs only those.
"""

import sys

import pytest

# They import what the quick tier does not install, or take minutes.
FULL_FILES = {
    "cli": "commands mistakes tokenize",
    "client": "clients",
    "models": "assumed_tensors family_files layouts llama onnx onnx_nodes tokenizer vocabularies",
    "reports": "pages",
    "server": "completions connections embeddings "
    "formats fuzz harm long_words serve tool_templates tools",
    "system": "cleanup custom_kernels failover families hybrid machines manual membership "
    "offload "
    "quantised reports services serving smollm2 speculation splits windows",
    "worker": "attention drafting experts models plain_path projections sampling selftest "
    "subgroups tuning turboquant",
}
_LEFT_OUT = ("onnxruntime", "playwright", "ray", "torch", "transformers")


def _is_full_file(path):
    return path.stem.removeprefix("test_") in FULL_FILES.get(path.parent.name, "").split()


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["quick", "full"], help="run only this tier's tests")


def pytest_configure(config):
    if config.option.tier == "quick":
        # So a quick test that imports one fails even where it is installed.
        sys.modules.update(dict.fromkeys(_LEFT_OUT))


def pytest_ignore_collect(collection_path, config):
    return (config.option.tier == "quick" and _is_full_file(collection_path)) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def tier_of(item):
        is_marked = any(map(item.get_closest_marker, ["full", "hub"]))
        return "full" if is_marked or _is_full_file(item.path) else "quick"

    if tier := config.option.tier:
        config.hook.pytest_deselected(items=[item for item in items if tier_of(item) != tier])
        items[:] = [item for item in items if tier_of(item) == tier]
