"""What transformers makes of a checkpoint folder, in fp32."""

from functools import cache

import numpy as np

# Lahar keeps keys and values in f16, and tiled kernels round their operands to it.
LOGIT_TOLERANCE = 0.02


@cache
def _load(folder):
    import torch
    import transformers

    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return lambda tokens: model(torch.tensor([list(tokens)])).logits[0].detach().numpy()


def logits(folder, tokens):
    """One row for each token."""
    return _load(folder)(tokens)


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
