"""What `lahar plan` counts, and how little of a model it needs."""

import json
import runpy
from pathlib import Path

from support.commands import lahar, output
from support.models import SYNTH_GGUF

ONE_GPU = '[[hypothetical]]\nname = "gpu"\nmemory = "24GiB"\nbandwidth_gbps = 900\n'


def plan(source, *flags):
    Path("gpu.toml").write_text(ONE_GPU)
    return lahar("plan", source, "--config=gpu.toml", "--workers=0", "--context=512", *flags)


def planned(source):
    return json.loads(output(plan(source, "--json")))


def synthetic(shape):
    runpy.run_path(str(SYNTH_GGUF))["write"](shape, "Q4_K_M", path := Path(f"{shape}.gguf"))
    return path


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
