"""A tiny Qwen3.5 with an MTP block, which is built from transformers' own layers."""

import copy
import itertools
from collections import defaultdict
from itertools import takewhile

import numpy as np
import torch
import transformers
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

from lahar import Sampling
from lahar.protocol.steps import Limits
from lahar.scheduler.serving.batching import Batcher
from lahar.scheduler.serving.sequences import Draft, TokenSequence
from support import conversions
from support.families import _SIZES, FAMILIES, _stacked, save_random
from support.gpu import load
from support.models import read_safetensors, tokenizer_of, write_safetensors


class WithMtp(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.main = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        config, width = copy.deepcopy(self.main.config), self.main.config.hidden_size
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        torch.manual_seed(0)
        self.mtp = mtp = type(self.main.model)(config)
        del mtp.embed_tokens
        mtp.fc = torch.nn.Linear(2 * width, width, bias=False)
        mtp.pre_fc_norm_embedding = Qwen3_5RMSNorm(width, config.rms_norm_eps)
        mtp.pre_fc_norm_hidden = Qwen3_5RMSNorm(width, config.rms_norm_eps)

    def hidden(self, ids):
        return self.main.model(ids, use_cache=False).last_hidden_state

    def draft(self, hidden, following):
        embedded = self.mtp.pre_fc_norm_embedding(self.main.model.embed_tokens(following))
        x = self.mtp.fc(torch.cat([embedded, self.mtp.pre_fc_norm_hidden(hidden)], -1))
        return self.mtp(inputs_embeds=x, use_cache=False).last_hidden_state

    @torch.no_grad()
    def guesses(self, tokens, count):
        """Greedy, after the last of the tokens."""
        ids = torch.tensor([tokens])
        hidden = self.hidden(ids[:, :-1])
        for _ in range(count):
            state = self.draft(hidden, ids[:, 1:])[:, -1:]
            hidden = torch.cat([hidden, state], 1)
            ids = torch.cat([ids, self.main.lm_head(state).argmax(-1)], 1)
        return ids[0, len(tokens) :].tolist()

    def save(self, folder):
        self.main.save_pretrained(folder)
        weights = {name: w.copy() for name, w in read_safetensors(folder / "model.safetensors")}
        weights |= {f"mtp.{name}": w.numpy() for name, w in self.mtp.state_dict().items()}
        write_safetensors(folder / "model.safetensors", weights)
        return folder


def _without_mtp(folder, family):
    model_type, options = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | options)
    return save_random(transformers.AutoModelForCausalLM.from_config(config), folder)


def random_mtp(folder, family="qwen3.5"):
    """The reference. Its weights are saved in the folder."""
    model = WithMtp(_without_mtp(folder, family))
    for weight in model.mtp.parameters():
        spread = 0.25 if weight.ndim == 1 else weight.shape[-1] ** -0.5
        weight.data = (torch.randn_like(weight) * spread).half().float()
    model.save(folder)
    return model


def train(folder, text, steps):
    """Both heads, and the block on its own state too, as when it makes a second guess."""
    model = WithMtp(_without_mtp(folder, "qwen3.5"))
    ids, head = torch.tensor(tokenizer_of(folder).encode(text).ids), model.main.lm_head
    # llama.cpp 9222 gives the block the state before the last norm, where Qwen gives it the one
    # after. With gains of one, that makes no difference.
    for norm in (model.main.model.norm, model.mtp.norm):
        norm.weight.requires_grad_(False).zero_()
    optimiser = torch.optim.AdamW(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps)
    for _ in range(steps):
        batch = ids[torch.randint(len(ids) - 131, (4, 1)) + torch.arange(131)]
        states = [model.hidden(batch[:, :128])]
        for shift in (1, 2):
            states.append(model.draft(states[-1], batch[:, shift : shift + 128]))
        loss = sum(
            torch.nn.functional.cross_entropy(head(state).mT, batch[:, n : n + 128])
            for n, state in enumerate(states, 1)
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return model.save(folder)


def mtp_gguf(folder, path):
    """As llama.cpp's converter writes it: the block is one more layer."""
    config = transformers.AutoConfig.from_pretrained(folder)
    layer, own = (f"{name}.{config.num_hidden_layers}." for name in ("model.layers", "blk"))
    names = {
        "mtp.layers.0.": layer,
        "mtp.fc.": f"{own}nextn.eh_proj.",
        "mtp.pre_fc_norm_embedding.": f"{own}nextn.enorm.",
        "mtp.pre_fc_norm_hidden.": f"{own}nextn.hnorm.",
        "mtp.norm.": f"{own}nextn.shared_head_norm.",
    }
    weights = _stacked(folder)
    for old, new in names.items():
        weights = {name.replace(old, new): weight for name, weight in weights.items()}
    return conversions.convert(folder, path, config, weights, mtp_blocks=1)


def steps_at_depth(model, prompt, count, depth, gpu=None, others=()):
    """The real batcher and executor, with the depth fixed. Yields each draft, after its tokens.

    `others` are the depths of further sequences, which come first in each step.
    """
    limits = Limits(context=512, kv_pages=8, recurrent_slots=12, step_tokens=32, step_rows=8)
    batcher, found = Batcher(limits, 1), defaultdict(dict)
    for number, most in enumerate([*others, depth]):
        tokens = prompt[len(others) - number :]
        sequence = TokenSequence(number, list(tokens), len(tokens) + count, frozenset(), Sampling())
        sequence.uses_model = True
        sequence.drafter = lambda tokens, made=found[sequence], most=most: Draft(
            made.get(len(tokens), ()), 1 + most, most
        )
        batcher.add(sequence)
    (drafts,) = (b.name for b in model.graph.buffers.values() if b.name.endswith(".drafts"))
    stored = {digest: bytes(data) for digest, data in model.weights.items()}
    with load(gpu, model.graph, stored, limits) as loaded:
        for plan in takewhile(bool, map(batcher.plan_step, itertools.count())):
            values = loaded.step(plan.runs, {"tokens": np.array(plan.tokens, np.int32)}).values
            for row, guesses in zip(plan.rows, values[drafts].tolist(), strict=True):
                found[row.sequence][row.position + 2] = [token for token in guesses if token >= 0]
            batcher.finish(plan.number, values["next_token"].tolist())
            if sequence.draft.tokens:
                yield list(sequence.tokens), sequence.draft.tokens
    yield list(sequence.tokens), []


def acceptance(model, prompts, count, depth):
    drafted = accepted = 0
    for prompt in prompts:
        *drafts, (whole, _) = steps_at_depth(model, prompt, count, depth)
        for tokens, guesses in drafts:
            hits = np.equal(guesses, whole[len(tokens) :][: len(guesses)])
            drafted, accepted = drafted + len(guesses), accepted + hits.cumprod().sum()
    return accepted / drafted
