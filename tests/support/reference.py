"""What transformers makes of a checkpoint folder, in fp32."""

import itertools
import json
from functools import cache

import numpy as np

# Lahar keeps keys and values in f16, and tiled kernels round their operands to it.
LOGIT_TOLERANCE = 0.02
_ROUTING_MARGIN = 0.008


@cache
def _load(folder):
    import torch
    import transformers

    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return lambda tokens, **options: model(torch.tensor([list(tokens)]), **options)


def logits(folder, tokens):
    """One row for each token."""
    return _load(folder)(tokens).logits[0].detach().numpy()


def clear_prompt(folder, length):
    """Random tokens, for which rounding cannot change a mixture's choice of experts."""
    active = json.loads((folder / "config.json").read_text()).get("num_experts_per_tok")

    def is_clear(tokens):
        routers = _load(folder)(tokens, output_router_logits=True).router_logits
        ranked = np.sort([router.detach().numpy() for router in routers])
        return (ranked[..., -active] - ranked[..., -active - 1]).min() > _ROUTING_MARGIN

    prompts = (random_prompt(length, seed) for seed in itertools.count())
    return next(tokens for tokens in prompts if not active or is_clear(tokens))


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
