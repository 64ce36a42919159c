"""Vectors and rankings through the server, against sentence-transformers'."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer

from support.commands import complaint, lahar
from support.families import text_folder
from support.gpu import slow
from support.servers import HELLO, serving

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "A lahar is a violent flow of mud down the side of a volcano.",
    "hi",
    "  Crème brûlée, 東京 and an emoji 🌋\n",
    "Paris is the capital of France. " * 9,
    "Mudflows follow river valleys.",
]
FILES = ["*.json", "vocab.txt", "model.safetensors"]


def downloaded(name):
    return snapshot_download(name, allow_patterns=FILES, ignore_patterns=["onnx/*", "openvino/*"])


def vectors(server, model, texts, **options):
    reply = server.client.embeddings.create(model=str(model), input=texts, **options)
    assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
    return np.array([entry.embedding for entry in reply.data])


def assert_alike(found, expected):
    lengths = [np.linalg.norm(rows, axis=-1) for rows in (found, expected)]
    assert ((found * expected).sum(-1) / lengths[0] / lengths[1]).min() >= 0.9999
    np.testing.assert_allclose(*lengths, rtol=2e-3)


def declare(folder, pooling, *more):
    """The files with which sentence-transformers describes a model."""
    kinds = {"Transformer": "", "Pooling": "1_Pooling"} | {kind: f"2_{kind}" for kind in more}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate(kinds.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    settings = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": False}
    settings[f"pooling_mode_{pooling}"] = True
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(settings))
    return folder


def tiny_encoder(folder, kind, tokenizer_from):
    torch.manual_seed(0)
    # RoBERTa's heads of 13 need padding.
    sizes = {"hidden_size": 52 if kind == "roberta" else 64}
    sizes |= {"intermediate_size": 96, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=280, num_hidden_layers=2, initializer_range=0.1, **sizes
    )
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return with_tokenizer(folder, tokenizer_from)


def with_tokenizer(folder, source):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(source / "tokenizer.json"), pad_token="<|im_end|>"
    )
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["cpu", slow("auto")])
def trained(request, tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("trained")
    with serving(folder, tiny_folder, MINILM, E5, RERANKER, device=request.param) as server:
        yield server


def rerank(server, **fields):
    status, text = server.request("/v1/rerank", json.dumps({"model": RERANKER, **fields}))
    return status, json.loads(text)


@pytest.mark.hub
class TestTrained:
    @pytest.mark.parametrize("name", [MINILM, E5])
    def test_vectors_do_not_depend_on_what_shares_their_batch(self, trained, name):
        expected = SentenceTransformer(downloaded(name), device="cpu").encode(TEXTS)
        assert_alike(vectors(trained, name, TEXTS), expected)
        with ThreadPoolExecutor(len(TEXTS)) as pool:
            singly = pool.map(lambda text: vectors(trained, name, text)[0], TEXTS)
        assert_alike(np.array(list(singly)), expected)

    def test_floats_token_ids_and_fewer_dimensions(self, trained):
        reference = SentenceTransformer(downloaded(MINILM), device="cpu")
        expected, ids = reference.encode(TEXTS[:1]), reference.tokenizer(TEXTS[0]).input_ids
        assert_alike(vectors(trained, MINILM, TEXTS[0], encoding_format="float"), expected)
        assert_alike(vectors(trained, MINILM, ids), expected)
        assert_alike(vectors(trained, MINILM, [ids, TEXTS[0]]), expected.repeat(2, 0))
        start = expected[:, :64] / np.linalg.norm(expected[:, :64])
        assert_alike(vectors(trained, MINILM, [ids], dimensions=64), start)
        usage = trained.client.embeddings.create(model=MINILM, input=TEXTS[0]).usage
        assert usage.prompt_tokens == usage.total_tokens == len(ids)

    def test_a_long_input_is_refused_or_cut_if_asked(self, trained):
        long = "mud and rock " * 100
        with pytest.raises(openai.BadRequestError, match=r"input\[1\] has 302 tokens.* 256") as why:
            vectors(trained, MINILM, ["hi", long])
        assert why.value.code == "context_length_exceeded"
        expected = SentenceTransformer(downloaded(MINILM), device="cpu").encode([long])
        assert_alike(vectors(trained, MINILM, long, extra_body={"truncate": True}), expected)

    def test_ranking(self, trained):
        query = "What is a lahar?"
        scores = CrossEncoder(downloaded(RERANKER), device="cpu").predict(
            [(query, text) for text in TEXTS]
        )
        results = rerank(trained, query=query, documents=TEXTS)[1]["results"]
        assert [result["index"] for result in results] == np.argsort(-scores).tolist()
        found = [result["relevance_score"] for result in results]
        np.testing.assert_allclose(found, -np.sort(-scores), atol=0.02)
        documents = [{"text": text} for text in TEXTS]
        _, reply = rerank(trained, query=query, documents=documents, top_n=1, return_documents=True)
        assert [result["document"] for result in reply["results"]] == documents[:1]

    def test_a_chat_model_answers_beside_them(self, trained):
        reply = trained.client.chat.completions.create(model="tiny", messages=HELLO, max_tokens=2)
        assert reply.usage.completion_tokens == 2
        assert [trained.request(path)[0] for path in ("/", "/live", "/metrics")] == [200] * 3

    @pytest.mark.parametrize(
        ("path", "fields", "message"),
        [
            ("embeddings", {"model": MINILM, "input": []}, "input"),
            ("embeddings", {"model": MINILM, "input": ["a", 1.5]}, "input: expected a string, a"),
            ("embeddings", {"model": MINILM, "input": "a", "truncate_prompt_tokens": 1}, "special"),
            ("embeddings", {"model": MINILM, "input": [[]]}, "is empty"),
            ("embeddings", {"model": MINILM, "input": [10**6]}, "token"),
            ("embeddings", {"model": MINILM, "input": ["a"] * 2049}, "2048"),
            ("embeddings", {"model": MINILM, "input": "a", "dimensions": 385}, "has 384"),
            ("embeddings", {"model": "tiny", "input": "a"}, "tiny"),
            ("embeddings", {"model": RERANKER, "input": "a"}, "/v1/rerank"),
            ("completions", {"model": MINILM, "prompt": "a"}, "/v1/embeddings"),
            ("rerank", {"model": RERANKER, "query": "a", "texts": ["b " * 600]}, "the query with"),
        ],
    )
    def test_mistakes(self, trained, path, fields, message):
        status, text = trained.request(f"/v1/{path}", json.dumps(fields))
        assert status == 400
        assert message in json.loads(text)["error"]["message"]


def test_an_encoder_on_vulkan(tmp_path, tiny_folder):
    folder = declare(tiny_encoder(tmp_path / "m", "bert", tiny_folder), "mean_tokens")
    texts = [text[:30] for text in TEXTS]
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts)
    with serving(tmp_path, folder, device="auto") as server:
        assert_alike(vectors(server, "m", texts), expected)
        assert_alike(vectors(server, "m", texts, dimensions=16), expected[:, :16])


def test_other_families_and_poolings(tmp_path, tiny_folder):
    encoders = [
        ("roberta", "cls_token"),
        ("xlm-roberta", "max_tokens"),
        ("bert", "weightedmean_tokens"),
    ]
    folders = [
        declare(tiny_encoder(tmp_path / kind, kind, tiny_folder), pooling)
        for kind, pooling in encoders
    ]
    # sentence-transformers would look for the picture processor of a whole Qwen3.5.
    for family in ("qwen3", "qwen3.5"):
        folder = with_tokenizer(text_folder(tmp_path / family, family), tiny_folder)
        folders.append(declare(folder, "lasttoken", "Normalize"))
    texts = [text[:100] for text in TEXTS]
    with serving(tmp_path, *folders) as server:
        assert server.request("/live")[0] == 200
        for folder in folders:
            reference = SentenceTransformer(str(folder), device="cpu")
            expected = np.array([reference.encode(text) for text in texts])
            for order in (1, -1):
                assert_alike(vectors(server, folder.name, texts[::order]), expected[::order])


@pytest.mark.parametrize(
    ("pooling", "more", "message"),
    [("mean_tokens", [], "last token"), ("lasttoken", ["Dense"], "'Dense' is not supported")],
)
def test_what_cannot_be_run_is_refused(tmp_path, tiny_folder, pooling, more, message):
    folder = declare(shutil.copytree(tiny_folder, tmp_path / "m"), pooling, *more)
    assert message in complaint(lahar("serve", folder, "--port=0", "--device=cpu"))
