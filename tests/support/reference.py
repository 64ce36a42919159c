"""What transformers makes of a checkpoint folder, in fp32."""

import itertools
import json
from functools import cache
from unittest import mock

import numpy as np

# Lahar keeps keys and values in f16, and tiled kernels round their operands to it.
LOGIT_TOLERANCE = 0.02
_ROUTING_MARGIN = 0.008


@cache
def _load(folder):
    import torch
    import transformers

    torch.set_num_threads(1)
    (kind,) = json.loads((folder / "config.json").read_text())["architectures"]
    model = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32)
    return lambda tokens: model(input_ids=torch.tensor([list(tokens)]))


def logits(folder, tokens):
    """One row for each token."""
    return _load(folder)(tokens).logits[0].detach().numpy()


def clear_prompt(folder, length):
    """Random tokens, for which rounding cannot change a mixture's choice of experts."""
    import torch

    def topk(scores, k, *arguments, topk=torch.topk, **options):
        ranked = scores.detach().sort(descending=True).values
        if (ranked.sum(-1) - 1).abs().max() < 1e-4:
            ranked = ranked.log()
        # A sigmoid is at most a quarter as steep as its logit.
        steepness = 4 if ranked[..., :k].min() >= 0 else 1
        if k < ranked.shape[-1]:
            margins.append(steepness * (ranked[..., k - 1] - ranked[..., k]).min())
        return topk(scores, k, *arguments, **options)

    def is_clear(tokens):
        margins[:] = [1]
        with mock.patch.object(torch, "topk", topk):
            logits(folder, tokens)
        return min(margins) > _ROUTING_MARGIN

    margins = []
    return next(filter(is_clear, (random_prompt(length, seed) for seed in itertools.count())))


def greedy(folder, prompt, count):
    """The next tokens. It ends early, before a near tie that rounding could decide."""
    tokens = list(prompt)
    for _ in range(count):
        row = logits(folder, tokens)[-1]
        second, first = np.sort(row)[-2:]
        if first - second < LOGIT_TOLERANCE:
            break
        tokens.append(int(row.argmax()))
    return tokens[len(prompt) :]


def random_prompt(length, seed=0):
    return np.random.default_rng(seed).integers(4, 272, length).tolist()
