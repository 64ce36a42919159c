"""What llama.cpp makes of a GGUF file."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np

from support.tools import llama_quantize


def run(program, *arguments, **options):
    command = [Path(llama_quantize()).with_name(program), *map(str, arguments)]
    # The validation layer is for Lahar's use of Vulkan.
    env = {name: value for name, value in os.environ.items() if not name.startswith("VK_")}
    done = subprocess.run(command, capture_output=True, timeout=120, env=env, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout


def last_logits(path, text):
    """The text's tokens, and the logits after the last of them."""
    out = path.with_suffix(".logits")
    flags = ["--device", "none", "-t", 1, "-c", 256, "--no-warmup", "--no-escape"]
    # Its flash attention sums in f16 on the CPU.
    flags += ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    run("llama-debug", "-m", path, "-p", text, "--save-logits", "--logits-output-dir", out, *flags)
    (tokens,) = out.glob("*-tokens.bin")
    logits = tokens.with_name(tokens.name.replace("-tokens", ""))
    return np.fromfile(tokens, np.int32).tolist(), np.fromfile(logits, np.float32)


def tokenize(path, text):
    """Without a BOS token."""
    flags = ["--stdin", "--ids", "--no-bos", "--no-escape", "--log-disable"]
    return json.loads(run("llama-tokenize", "-m", path, *flags, input=text.encode()))
