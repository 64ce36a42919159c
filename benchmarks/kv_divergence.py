"""How far each kind of KV cache moves a model's predictions from those of transformers in fp32.

python benchmarks/kv_divergence.py HuggingFaceTB/SmolLM2-135M-Instruct --device cpu
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
import transformers

import lahar
from lahar.protocol.values import Array

STEP_TOKENS = 16


def log_softmax(logits: Array) -> Array:
    return np.asarray(torch.tensor(logits).double().log_softmax(-1))


def predict(client: lahar.Client, model: lahar.Model, chunks: Array) -> Array:
    """Log probabilities after each token of each chunk."""
    rows = []
    with client.load(model.graph, weights=model.weights, context=chunks.shape[1]) as program:
        for chunk in chunks:
            program.reset()
            for ids in chunk.reshape(-1, STEP_TOKENS):
                rows.append(program.step({"tokens": ids}, sampled=len(ids))["logits"])
    return log_softmax(np.concatenate(rows).reshape(*chunks.shape, -1))


def summary(found: Array, expected: Array, chunks: Array) -> dict[str, float]:
    divergences = (np.exp(expected) * (expected - found)).sum(axis=-1)
    actual = np.take_along_axis(found[:, :-1], chunks[:, 1:, None], axis=-1)
    return {
        "mean_kl": divergences.mean(),
        "p99_kl": float(np.quantile(divergences, 0.99)),
        "same_top_token": (found.argmax(axis=-1) == expected.argmax(axis=-1)).mean(),
        "perplexity": np.exp(-actual.mean()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint folder or a Hugging Face id")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--chunks", type=int, default=3, help="of 512 tokens each")
    options = parser.parse_args()
    text = " ".join(options.text.read_text(encoding="utf-8").split())
    tokens = lahar.Model(options.model).tokenizer.encode(text)
    chunks = np.reshape(tokens[: 512 * options.chunks], (options.chunks, 512))

    reference = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32
    )
    with torch.no_grad():
        expected = log_softmax(reference(torch.tensor(chunks)).logits.numpy())
    with lahar.local_cluster(1, device=options.device) as address, lahar.connect(address) as client:
        for kv_cache in ("f16", "tq4", "tq3"):
            found = predict(client, lahar.Model(options.model, kv_cache=kv_cache), chunks)
            print(json.dumps({"kv_cache": kv_cache} | summary(found, expected, chunks)), flush=True)


if __name__ == "__main__":
    main()
