#!/usr/bin/env python3
"""Count the tokens that a step commits, for a trained model's answers to three kinds of task.

    python benchmarks/tokens_a_step.py HuggingFaceTB/SmolLM2-360M-Instruct

transformers gives the greedy answers. The real batcher and lookup then replay them at a GPU's
costs, on which the chosen depth depends. So it needs the `dev` packages, and no GPU.
"""

import argparse
import inspect
import textwrap
from pathlib import Path

import torch
import transformers
from simulate_stages import CASES, Stream, simulate

_MOST_TOKENS = 320
_LICENCE = Path("/usr/share/common-licenses/GPL-3")


def tasks() -> dict[str, str]:
    code = inspect.getsource(textwrap.indent)
    passage = " ".join(_LICENCE.read_text().partition("Preamble")[2].split()[:180])
    return {
        "Editing code": f"```python\n{code}```\nRename `prefix` to `margin`. Give all the code.",
        "Quoting a document": f"{passage}\n\nQuote the sentences about freedom, word for word.",
        "Free prose": "Write a story about a village below a volcano.",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hugging Face id, or a folder")
    name = parser.parse_args().model
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    costs = CASES["Like 8B Q4_K_M on a Hopper GPU"]
    print("| Task | Tokens | Tokens a step | Simulated speed-up |\n| --- | --- | --- | --- |")
    for task, text in tasks().items():
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
        )
        whole = model.generate(**asked, max_new_tokens=_MOST_TOKENS, do_sample=False)[0].tolist()
        prompt, answer = whole[: (cut := asked["input_ids"].shape[1])], whole[cut:]
        (plain_ms, _), (guessing_ms, steps) = (
            simulate(1, costs, [Stream(prompt, answer, prediction)]) for prediction in (None, [])
        )
        print(
            f"| {task} | {len(answer)} | {len(answer) / steps:.2f} | {plain_ms / guessing_ms:.2f} |"
        )


if __name__ == "__main__":
    main()
