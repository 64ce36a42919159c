"""How far the kernels' predictions are from NumPy's in fp32, on the same weights and real text.

PYTHONPATH=tests python -m support.divergence MODEL --tokens 512 [PATH ...]
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from lahar import Model
from lahar.protocol.steps import Limits, Run, pages_for
from lahar.worker.gpu.backend import open_gpu
from lahar.worker.vulkan.info import choose_device
from support.gpu import load

TEXT = Path("/usr/share/common-licenses/GPL-3")

# The tokens in a step, and what the device is said to offer. Lavapipe does not claim int8_dot.
PATHS = {
    "decode-float": (1, {"int8_dot": False, "tile": 0}),
    "decode-int8": (1, {"int8_dot": True, "tile": 0}),
    "prefill-float": (64, {"int8_dot": False, "tile": 0}),
    "prefill-int8": (64, {"int8_dot": True, "tile": 0}),
    "prefill-tiles": (64, {"int8_dot": False}),
}


def predict(gpu, model, tokens, step_tokens):
    """Log probabilities after each token, and the kernels that ran."""
    pages = tuple(range(pages_for(len(tokens))))
    limits = Limits(context=len(tokens), kv_pages=len(pages), step_tokens=64, step_rows=64)
    rows, kernels = [], set()
    with load(gpu, model.graph, model.weights, limits) as loaded:
        for at in range(0, len(tokens), step_tokens):
            ids = np.array(tokens[at : at + step_tokens], np.int32)
            run = Run(
                position=at,
                count=len(ids),
                pages=pages[: pages_for(at + len(ids))],
                sampled=len(ids),
            )
            job = loaded.step([run], {"tokens": ids}, timed=at == 0)
            rows.append(job.values["logits"])
            kernels |= {dispatch.kernel.partition(".")[0] for dispatch in job.dispatches}
    logits = np.concatenate(rows).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), kernels


def measure(model, path, tokens, expected):
    step_tokens, offered = PATHS[path]
    with open_gpu(lambda devices: replace(choose_device(devices, "auto"), **offered)) as gpu:
        found, kernels = predict(gpu, model, tokens, step_tokens)
    divergences = (np.exp(expected) * (expected - found)).sum(axis=1)
    return {
        "path": path,
        "tokens": len(tokens),
        "mean_kl": divergences.mean(),
        "max_kl": divergences.max(),
        "same_top_token": (found.argmax(axis=1) == expected.argmax(axis=1)).mean(),
        "kernels": sorted(name for name in kernels if name.startswith(("mat", "attention"))),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Model)
    parser.add_argument("paths", nargs="*", default=list(PATHS))
    parser.add_argument("--tokens", type=int, default=512)
    options = parser.parse_intermixed_args()
    text = " ".join(TEXT.read_text().partition("Preamble")[2].split())
    tokens = options.model.tokenizer.encode(text)[: options.tokens]
    expected, _ = predict(None, options.model, tokens, 64)
    for path in options.paths:
        print(json.dumps(measure(options.model, path, tokens, expected)), flush=True)


if __name__ == "__main__":
    main()
