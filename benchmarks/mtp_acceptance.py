#!/usr/bin/env python3
"""Check the MTP block's wiring against llama-server, on a tiny Qwen3.5 that is trained here.

    PYTHONPATH=tests python benchmarks/mtp_acceptance.py out/mtp

Wrong wiring only lowers acceptance, so random weights cannot show it. It needs the `dev` packages,
and llama-server on PATH. It trains on this project's docs, on the CPU.
"""

import argparse
import json
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from serving import server

import lahar
from support.mtp import acceptance, mtp_gguf, train
from support.tools import ROOT

PROMPTS, PROMPT_CHARACTERS, TOKENS = 24, 40, 80


def their_acceptance(port: int, prompts: list[list[int]]) -> float:
    drafted = accepted = 0
    for prompt in prompts:
        body = {"prompt": prompt, "n_predict": TOKENS, "temperature": 0, "cache_prompt": False}
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/completion", json.dumps(body))
            timings = json.load(connection.getresponse())["timings"]
        drafted, accepted = drafted + timings["draft_n"], accepted + timings["draft_n_accepted"]
    return accepted / drafted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="the folder for the trained model")
    parser.add_argument("--steps", type=int, default=400, help="of training")
    args = parser.parse_args()
    pages = (path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("docs/*.md")))
    text = "".join(pages).encode("ascii", "ignore").decode()
    if not (path := args.out / "mtp.gguf").exists():
        mtp_gguf(train(args.out, text, args.steps), path)
    model = lahar.Model(path, drafts=True)
    starts = range(0, len(text), len(text) // PROMPTS + 1)
    prompts = [model.tokenizer.encode(text[at : at + PROMPT_CHARACTERS]) for at in starts]
    print("| Guesses a step | Lahar | llama-server |\n| --- | --- | --- |")
    for depth in (1, 3):
        flags = ["--spec-type", "draft-mtp", "--spec-draft-n-max", depth, "--spec-draft-p-min", 0]
        with server("llama-server", "-m", path, "-c", 512, "-np", 1, "-t", 1, *flags) as port:
            theirs = their_acceptance(port, prompts)
        print(f"| {depth} | {acceptance(model, prompts, TOKENS, depth):.1%} | {theirs:.1%} |")


if __name__ == "__main__":
    main()
