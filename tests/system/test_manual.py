"""The examples run, and so does the Python in the manual."""

import re
import subprocess
import sys

import numpy as np
import pytest
import tokenizers

import lahar
from support import reference
from support.models import SMOLLM2
from support.tools import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = ROOT / "examples"


def python(*arguments, cwd):
    return subprocess.check_output([sys.executable, *arguments], cwd=cwd).decode()


def samples(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


def test_the_mixed_graph_example_writes_the_files_beside_it(tmp_path):
    *stages, difference = python(EXAMPLES / "mixed_graph.py", cwd=tmp_path).splitlines()
    assert [line.split()[0] for line in stages] == ["worker-0", "worker-1"]
    assert float(difference.split()[-1]) < 1e-4
    written, shipped = (lahar.Graph.load(folder / "mixed.json") for folder in (tmp_path, EXAMPLES))
    assert (written.nodes, written.buffers) == (shipped.nodes, shipped.buffers)
    assert np.array_equal(np.load(tmp_path / "x.npy"), np.load(EXAMPLES / "x.npy"))


def test_the_generate_example(tmp_path, tiny_folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(tiny_folder / "tokenizer.json"))
    prompt = tokenizer.encode("<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n").ids
    start = tokenizer.decode(reference.greedy(tiny_folder, prompt, 8)).rstrip("\ufffd")
    assert start
    assert python(EXAMPLES / "generate.py", tiny_folder, "hi", cwd=tmp_path).startswith(start)


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_a_pages_python_runs(tmp_path, tiny_folder, page):
    # A folder that exists wins over a Hugging Face id.
    (tmp_path / SMOLLM2).parent.mkdir()
    (tmp_path / SMOLLM2).symlink_to(tiny_folder)
    script = "\n".join([*samples(page), "print('reached the end')"])
    assert python("-c", script, cwd=tmp_path).endswith("reached the end\n")


def test_the_manual_names_the_whole_public_api():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in lahar.__all__ if not re.search(rf"\b{name}\b", manual)] == []
