"""A real model, against tokens that transformers chose in fp32."""

import json
import os
from itertools import product

import pytest

import lahar
from support.commands import lahar_process, output
from support.models import SMOLLM2
from support.tools import ROOT

pytestmark = pytest.mark.hub

LINES = (ROOT / "tests" / "data" / "smollm2-greedy.jsonl").read_text(encoding="utf-8").splitlines()
CASES = [json.loads(line) for line in LINES]
SETUPS = [("safetensors", 1), ("safetensors", 2), ("safetensors", 3), ("gguf", 1)]
NEAR_TIE = 0.1

pairing = product if os.environ.get("LAHAR_THOROUGH") else zip


@pytest.mark.parametrize(
    ("setup", "number"),
    [
        pytest.param(setup, number, marks=() if setup == SETUPS[-1] else pytest.mark.slow)
        for setup, number in pairing(SETUPS, [2, 0, 1, 3])
    ],
    ids=str,
)
def test_greedy_tokens_equal_the_reference(request, setup, number):
    (format, workers), case = setup, CASES[number]
    source = request.getfixturevalue("smollm2_f16") if format == "gguf" else SMOLLM2
    flags = ["--temperature=0", f"-n{len(case['tokens'])}", f"--workers={workers}", "--json"]
    result = json.loads(
        output(lahar_process("run", source, case["prompt"], *flags, *["--raw"] * case["raw"]))
    )
    assert result["prompt_tokens"] == case["prompt_tokens"]
    assert len(result["stages"]) == workers
    assert "cpu" not in [stage["device"] for stage in result["stages"]]
    if result["tokens"] == case["tokens"]:
        assert result["text"] == case["text"]
    else:
        compare_past_near_ties(lahar.Model(source), workers, case, result["tokens"])


def compare_past_near_ties(model, workers, case, tokens):
    """A near tie may go either way: the reference token is fed, and the comparison goes on."""
    expected = case["tokens"]
    with lahar.local_cluster(workers) as address, lahar.connect(address) as client:
        program = client.load(model.graph, weights=model.weights, context=128)
        while tokens != expected:
            at = next(at for at, token in enumerate(tokens) if token != expected[at])
            assert case["margins"][at] < NEAR_TIE, f"token {at} of {tokens}"
            tokens = expected[: at + 1]
            if left := len(expected) - len(tokens):
                tokens += program.generate(case["prompt_tokens"] + tokens, max_tokens=left)
