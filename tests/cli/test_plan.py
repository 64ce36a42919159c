"""What `lahar plan` counts, and how little of a model it needs."""

import json
import os
from pathlib import Path

import gguf
import pytest

from support.commands import complaint, lahar, output
from support.models import TINY_CONFIG, synthetic_gguf, tiny_checkpoint

ONE_GPU = '[[hypothetical]]\nname = "gpu"\nmemory = "24GiB"\nbandwidth_gbps = 900\n'


def plan(source, *flags):
    Path("gpu.toml").write_text(ONE_GPU)
    return lahar("plan", source, "--config=gpu.toml", "--workers=0", "--context=512", *flags)


def planned(source):
    return json.loads(output(plan(source, "--json")))


def synthetic(shape, **options):
    return synthetic_gguf(shape, "Q4_K_M", Path(f"{shape}.gguf"), **options)


def test_recurrent_state_is_counted_apart_from_the_kv_cache():
    path = synthetic("tiny-qwen3.5")
    found = planned(path)
    (stage,), slots = found["stages"], found["recurrent_slots"]
    # One layer has keys and values: two heads of 256, in f16.
    assert stage["kv_bytes"] == found["kv_tokens"] * 2 * 2 * 256 * 2
    # Three have six matrices of 128 by 128, and three rows of 2 + 2 + 6 heads, in f32.
    assert stage["recurrent_bytes"] == slots * 3 * (6 * 128 * 128 + 3 * 10 * 128) * 4 > 0
    text = output(plan(path))
    assert f"and {slots} recurrent slots" in text
    assert "KV cache  Recurrent  Scratch" in text
    assert "window" not in text


def test_layers_with_a_window_have_a_pool_of_their_own():
    path = synthetic("tiny-gpt-oss")
    found = planned(path)
    (stage,), window_tokens = found["stages"], found["window_tokens"]
    assert 0 < window_tokens < found["kv_tokens"]
    # Two layers of each kind have keys and values: two heads of 64, in f16.
    assert stage["kv_bytes"] == (found["kv_tokens"] + window_tokens) * 2 * 2 * 2 * 64 * 2
    assert stage["recurrent_bytes"] == found["recurrent_slots"] == 0
    text = output(plan(path))
    assert f"and a sliding-window pool of {window_tokens:,}" in text
    assert "recurrent" not in text.lower()


def test_gemma_4_31b_holds_32768_tokens_in_4_gib():
    path = synthetic("gemma-4-31b", only_header=True)
    Path("gpu.toml").write_text(f"[scheduler]\nkv_tokens = 32768\n{ONE_GPU}")
    flags = ("--config=gpu.toml", "--workers=0", "--context=32768", "--json")
    found = json.loads(output(lahar("plan", path, *flags)))
    assert found["context"] == 32_768
    assert found["stages"][0]["kv_bytes"] <= 4 * 2**30


def test_a_gguf_header_alone_gives_the_plan_of_the_file():
    path = synthetic("tiny-gemma-4-moe")
    expected = planned(path)
    path.write_bytes(path.read_bytes()[: gguf.GGUFReader(path).data_offset])
    assert planned(path) == expected
    assert "it ends in its tensor data" in complaint(lahar("run", path, "Hello"))
    os.truncate(path, 1000)
    assert "it ends in its metadata" in complaint(plan(path))


def test_a_config_alone_gives_the_plan_of_the_folder():
    folder = tiny_checkpoint("own", dtype="F16", torch_dtype="float16")
    expected, weights = planned(folder), folder / "model.safetensors"
    os.truncate(weights, 8 + int.from_bytes(weights.read_bytes()[:8], "little"))
    assert planned(folder) == expected
    weights.unlink()
    assert planned(folder) == planned(folder / "config.json") == expected


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"dtype": "float8_e4m3fn"}, "'float8_e4m3fn' is not supported"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be at most"),
        ({"hidden_size": 2**30, "head_dim": 64}, "config.json"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused(changes, problem):
    Path("config.json").write_text(json.dumps(TINY_CONFIG | changes))
    assert problem in complaint(plan("config.json"))
