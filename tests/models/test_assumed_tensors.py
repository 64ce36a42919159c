"""A config.json alone, against the tensors that transformers saves beside it."""

import json

import pytest

from lahar.models.outline import outline
from lahar.models.sources import open_headers
from lahar.protocol.graph import TensorType
from support.families import FAMILIES, family_folder

pytestmark = pytest.mark.full

VARIANTS = [
    ("qwen3_moe", {"mlp_only_layers": [1]}),
    ("qwen2_moe", {"decoder_sparse_step": 2, "qkv_bias": False}),
    ("deepseek3", {"q_lora_rank": None, "n_shared_experts": 2, "first_k_dense_replace": 2}),
]


def buffers_of(source):
    graph = outline(*open_headers(source), "f16")
    return {name: (buffer.type, buffer.shape) for name, buffer in graph.buffers.items()}


@pytest.mark.parametrize(("family", "changes"), [*((name, {}) for name in FAMILIES), *VARIANTS])
def test_the_graph_is_that_of_the_whole_folder(tmp_path, family, changes):
    folder = family_folder(tmp_path, family, **changes)
    assert buffers_of(folder / "config.json") == buffers_of(folder)


def test_only_the_experts_of_a_quantised_gpt_oss_are_mxfp4(tmp_path):
    config = family_folder(tmp_path, "gpt_oss") / "config.json"
    quantised = {"quantization_config": {"quant_method": "mxfp4"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | quantised))
    packed = {name for name, (type, _) in buffers_of(config).items() if type is TensorType.MXFP4}
    assert packed == {
        f"blk.{layer}.ffn_{part}_exps.weight" for layer in (0, 1) for part in ("gate", "up", "down")
    }
