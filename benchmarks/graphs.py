#!/usr/bin/env python3
"""Measure ResNet-50 and BERT-base against eager PyTorch in fp16, on the same GPU.

    python benchmarks/graphs.py resnet
    python benchmarks/graphs.py bert

Needs PyTorch with CUDA, transformers and sentence-transformers. The weights are random.
The figures are milliseconds, so a ratio below 1 means that Lahar is faster.
"""

import argparse
import base64
import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import torch
import transformers
from engines import LAHAR
from results import Row, save, shown
from serving import server

import lahar

TEXTS, FEWEST_WORDS, MOST_WORDS = 1024, 8, 500
CUDA = torch.cuda.is_available()


def milliseconds_of(work: Callable[[], object], runs: int) -> list[float]:
    """After a few runs that warm up."""
    times = []
    for _ in range(runs + max(2, runs // 4)):
        started = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - started))
    return times[-runs:]


def on_the_peer(module: torch.nn.Module) -> torch.nn.Module:
    return module.half().cuda() if CUDA else module


def exported_resnet(path: Path) -> torch.nn.Module:
    config = transformers.ResNetConfig(num_labels=1000)
    module = transformers.ResNetForImageClassification(config).eval()
    names = {"input_names": ["pixels"], "output_names": ["logits"]}
    picture, axes = torch.zeros(1, 3, 224, 224), {"pixels": {0: "batch"}}
    torch.onnx.export(module, (picture,), path, dynamo=False, dynamic_axes=axes, **names)
    return module


@torch.inference_mode()
def resnet(folder: Path) -> Iterator[Row]:
    """At the client, each engine takes pictures from the host and returns logits to it."""
    module = on_the_peer(exported_resnet(folder / "resnet.onnx"))
    like, events = next(module.parameters()), list[lahar.TimingEvent]()
    torch.backends.cudnn.benchmark = True

    def classify(pixels: np.ndarray) -> np.ndarray:
        return module(torch.from_numpy(pixels).to(like.device).to(like)).logits.cpu().numpy()

    def on_the_gpu(pixels: torch.Tensor) -> None:
        module(pixels)
        torch.cuda.synchronize()

    graph = lahar.Graph.from_onnx(folder / "resnet.onnx")
    with (
        lahar.local_cluster() as address,
        lahar.connect(address) as client,
        client.load(graph) as program,
        client.load(graph, on_timing=events.append) as timed,
    ):
        for batch, runs in ((1, 100), (32, 20)):
            pixels = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)
            ours, theirs = partial(program.step, {"pixels": pixels}), partial(classify, pixels)
            found, expected = ours()["logits"], theirs()
            assert np.abs(found - expected).max() < 0.02 * np.abs(expected).max()
            times = (milliseconds_of(each, runs) for each in (ours, theirs))
            yield Row(f"Batch {batch}, at the client", *times)
            milliseconds_of(partial(timed.step, {"pixels": pixels}), runs)
            steps = [each for each in events if isinstance(each, lahar.StepTimed)][-runs:]
            gpu_ms = [(step.stages[0].gpu_ns or 0) / 1e6 for step in steps]
            peer = partial(on_the_gpu, torch.from_numpy(pixels).to(like))
            yield Row(f"Batch {batch}, on the GPU", gpu_ms, milliseconds_of(peer, runs))


def saved_bert(folder: Path) -> list[str]:
    """Returns its words."""
    config, special = transformers.BertConfig(), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = [f"w{number}" for number in range(config.vocab_size - len(special))]
    transformers.BertModel(config).save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(special + words)}
    transformers.BertTokenizer(vocabulary, model_max_length=512).save_pretrained(folder)
    return words


def bert(folder: Path) -> Iterator[Row]:
    """The texts' lengths are spread evenly on a log scale. Lahar gets them in one HTTP request."""
    from sentence_transformers import SentenceTransformer

    words, rng = saved_bert(folder), random.Random(0)
    lengths = np.geomspace(FEWEST_WORDS, MOST_WORDS, TEXTS).astype(int)
    texts = [" ".join(rng.choices(words, k=length)) for length in lengths]
    rng.shuffle(texts)
    peer = on_the_peer(SentenceTransformer(str(folder)))
    body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()

    def embed() -> np.ndarray:
        with urlopen(f"http://127.0.0.1:{port}/v1/embeddings", body) as reply:
            rows = [base64.b64decode(each["embedding"]) for each in json.load(reply)["data"]]
        return np.frombuffer(b"".join(rows), np.float32).reshape(TEXTS, -1)

    with server(*LAHAR, "serve", folder) as port:
        found, expected = map(torch.tensor, (embed(), peer.encode(texts)))
        assert torch.cosine_similarity(found, expected.float()).min() > 0.999
        ours = milliseconds_of(embed, 5)
    for size in (32, 128):
        theirs = milliseconds_of(partial(peer.encode, texts, batch_size=size), 5)
        yield Row(f"{TEXTS:,} texts; the peer takes {size} at a time", ours, theirs)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (resnet, bert)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--json", type=Path, help="a file for every run's figure")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        save(arguments.json, shown(parts[arguments.part](Path(scratch))))
