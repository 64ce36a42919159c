"""Vocabularies trained here in real models' schemes, against the programs that define them."""

import io
import json
import os
import random
import re
import subprocess
import unicodedata
from pathlib import Path

import gguf
import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from lahar.models.model import load_tokenizer
from lahar.models.schemes import SCHEMES
from lahar.models.tokenizer import END_TOKENS
from lahar.protocol.errors import ModelError
from support import llama_cpp
from support.models import finish_gguf
from support.tools import llama_quantize

pytestmark = pytest.mark.full

PIECES = [
    *["the", "The", "valley", "LAHAR", "mudFlow", "'s", "'LL", "'re", "don't", "a", "I"],
    *[" ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "/", ".", "...", "(", "_"],
    *["1", "42", "2024", "1234567", "½", "été", "Привет", "日本語", "火山", "🌋", "👩‍🔬"],
    *[
        "e\u0301",
        "\u0308",
        "हिन्दी",
        "น้ำ",
        "かな",
        "カナー",
        "한글",
        "\u3002",
        "\u3000",
        "\u0663\u0664",
    ],
    *["'T", "'ve", "I'M", "'d", "\u2019s", "\n\n\n", " \n", "$", "+", "~", "`", "\u200b"],
]
DEFAULT_SCHEMES = ["llama-bpe", "qwen2", "tekken", "qwen35", "gpt-4o", "glm4", "deepseek-v3"]
UNMERGED = "pyroclastic"
"""A token that no merges lead to."""


def noise(seed, length):
    return "".join(random.Random(seed).choices(PIECES, k=length))


def write_vocabulary(path, model, tokens, kinds, **metadata):
    out = gguf.GGUFWriter(path, "llama")
    out.add_tokenizer_model(model)
    out.add_token_list(tokens)
    out.add_token_types(kinds)
    for key, value in metadata.items():
        getattr(out, f"add_{key}")(value)
    return finish_gguf(out)


def with_special_tokens(path, text):
    return json.loads(
        llama_cpp.run("llama-tokenize", "-m", path, "-p", text, "--ids", "--log-disable")
    )


@pytest.fixture(scope="module")
def byte_pairs():
    """Trained on unsplit text, so that merges would cross any boundary that is missed."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trained.pre_tokenizer = to_bytes
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=2500,
        initial_alphabet=to_bytes.alphabet(),
        special_tokens=["<|endoftext|>", "<think>"],
        show_progress=False,
    )
    trained.train_from_iterator([noise(seed, 3) for seed in range(9000)], trainer)
    model = json.loads(trained.to_str())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), UNMERGED]
    return tokens, list(map(" ".join, model["merges"]))


def train_sentencepiece(**options):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(noise(seed, 12) for seed in range(400)),
        model_writer=written,
        **{
            "model_type": "bpe",
            "vocab_size": 500,
            "byte_fallback": True,
            "split_digits": True,
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
            "num_threads": 1,
            "minloglevel": 2,
            **options,
        },
    )
    return written.getvalue()


@pytest.fixture(scope="module")
def llama2_model():
    return train_sentencepiece(allow_whitespace_only_pieces=True)


@pytest.mark.parametrize(
    "pre",
    [pytest.param(n, marks=[] if n in DEFAULT_SCHEMES else pytest.mark.slow) for n in SCHEMES],
)
def test_byte_pair_ids_are_those_of_llama_tokenize(tmp_path, byte_pairs, pre):
    tokens, merges = byte_pairs
    path = write_vocabulary(
        tmp_path / "v.gguf",
        "gpt2",
        tokens,
        [3, 4] + [1] * (len(tokens) - 2),
        tokenizer_pre=pre,
        token_merges=merges,
        bos_token_id=0,
        eos_token_id=0,
    )
    text = f"{noise(-1, 6000)}<think>{UNMERGED} {noise(-2, 20)}<|endoftext|>  "
    if pre in ("tekken", "gpt-4o"):
        # They split words where the case changes, which llama.cpp sees only in ASCII. And it takes
        # their combining marks for punctuation.
        apart = ("Lu", "Ll", "Mn", "Mc")
        text = "".join(c for c in text if c.isascii() or unicodedata.category(c) not in apart)
    if pre == "deepseek-v3":
        # It splits at symbols, and llama.cpp's list of those in ASCII lacks this one.
        text = text.replace("~", "")
    tokenizer = load_tokenizer(path)
    ids = tokenizer.encode(text, add_special=False)
    assert ids == llama_cpp.tokenize(path, text)
    assert tokenizer.decode(ids) == text.replace("<|endoftext|>", "")
    assert tokenizer.encode("a") == with_special_tokens(path, "a")


@pytest.mark.parametrize("pre", ["tekken", "gpt-4o", "qwen35"])
def test_marks_and_cases_beyond_ascii_split_words_as_in_transformers(pre):
    def words(pattern):
        split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
        return split.pre_tokenize_str(noise(-1, 6000))

    assert words(*SCHEMES[pre].patterns) == words(GGUF_PRE_TOKENIZER_SPLITS[pre])


@pytest.mark.parametrize("merges_every_run", [True, False])
def test_gemma_4_ids_are_those_of_llama_tokenize(tmp_path, merges_every_run):
    """Its merges cross spaces, a run of line ends may be a token, and rare characters are bytes."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, show_progress=False)
    trained.train_from_iterator([noise(seed, 3).replace(" ", "▁") for seed in range(5000)], trainer)
    model = json.loads(trained.to_str())["model"]
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<|turn>", "<turn|>"]
    spelled = [f"<0x{byte:02X}>" for byte in range(256)]
    learnt = sorted({*model["vocab"], *("\n" * count for count in range(1, 32))})
    merges = list(map(" ".join, model["merges"]))
    if merges_every_run:
        cuts = ("\n" * a + " " + "\n" * (n - a) for n in range(31, 1, -1) for a in range(1, n))
        merges += [cut for cut in cuts if cut not in merges]
    path = write_vocabulary(
        tmp_path / "v.gguf",
        "gemma4",
        [*special, "<|channel>", *spelled, *learnt],
        [3] * len(special) + [4] + [6] * len(spelled) + [1] * len(learnt),
        token_merges=merges,
        bos_token_id=2,
        eos_token_id=1,
        add_bos_token=False,
        add_space_prefix=False,
    )
    runs = "".join("a" + "\n" * count for count in range(1, 80 if merges_every_run else 32))
    body = f" user\n{noise(-1, 6000)}<|channel> ǂ🦣{runs}{' ' * 40}a"
    text, tokenizer = f"<|turn>{body}<turn|>", load_tokenizer(path)
    ids = tokenizer.encode(text, add_special=False)
    assert ids == llama_cpp.tokenize(path, text)
    assert tokenizer.decode(ids) == body
    assert tokenizer.encode("a") == with_special_tokens(path, "a") == [2, 263 + learnt.index("a")]


@pytest.mark.parametrize(
    "special",
    [
        sorted(END_TOKENS - {"<|call|>", "<|return|>", "<|tool_response>"}),
        ["<|start|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"],
        ["<eos>", "</s>", "<|turn>", "<turn|>", "<|tool_response>", "<tool_response|>"],
        ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|im_start|>", "<|im_end|>"],
    ],
    ids=["most", "harmony", "gemma4", "infill"],
)
def test_end_tokens_are_those_of_llama_cpp(tmp_path, byte_pairs, special):
    tokens = [*byte_pairs[0], *(token for token in special if token not in byte_pairs[0])]
    path = write_vocabulary(
        tmp_path / "v.gguf",
        "gpt2",
        tokens,
        [3, 4] + [3 if token in special else 1 for token in tokens[2:]],
        tokenizer_pre="qwen2",
        token_merges=byte_pairs[1],
        bos_token_id=0,
        eos_token_id=0,
    )
    command = [Path(llama_quantize()).with_name("llama-tokenize"), "-m", path, "-p", "a"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("VK_")}
    log = subprocess.run(command, capture_output=True, env=env).stderr.decode(errors="replace")
    ends = {tokens[int(id)] for id in re.findall(r"EOG token += (\d+)", log)}
    assert {tokens[id] for id in load_tokenizer(path).stop_tokens} == ends


def test_gemma_ids_are_those_of_llama_tokenize_and_of_sentencepiece(tmp_path):
    """No space is added, and runs of spaces and line ends are whole tokens."""
    whole = [
        "<start_of_turn>",
        "<end_of_turn>",
        "</s>",
        *(char * count for char in "\n\t▁" for count in range(1 + (char == "▁"), 32)),
    ]
    marks = {"bos_piece": "<bos>", "eos_piece": "<eos>"}
    model = train_sentencepiece(
        add_dummy_prefix=False, user_defined_symbols=whole, vocab_size=600, **marks
    )
    trained = sentencepiece.SentencePieceProcessor(model_proto=model)
    pieces = [trained.id_to_piece(id) for id in range(len(trained))]
    path = write_vocabulary(
        tmp_path / "v.gguf",
        "llama",
        [piece.replace("▁", " ") if piece in whole else piece for piece in pieces],
        [2, 3, 3, 3] + [4] * (len(whole) - 1) + [6] * 256 + [1] * (600 - 259 - len(whole)),
        token_scores=[trained.get_score(id) for id in range(600)],
        add_space_prefix=False,
    )
    body = f"user\n{noise(-1, 3000)}</s>{' ' * 40}a"
    text, tokenizer = f"<start_of_turn>{body}<end_of_turn>", load_tokenizer(path)
    ids = tokenizer.encode(text, add_special=False)
    assert ids == llama_cpp.tokenize(path, text) == trained.encode(text)
    assert tokenizer.decode(ids) == body
    assert {pieces[id] for id in tokenizer.stop_tokens} == {"<eos>", "<end_of_turn>"}


def test_gemmas_added_runs_of_spaces_decode_as_spaces(tmp_path):
    vocabulary = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "a", "▁", "▁▁"]
    reference = transformers.GemmaTokenizer({token: id for id, token in enumerate(vocabulary)}, [])
    reference.add_tokens(["▁▁"])
    reference.save_pretrained(tmp_path)
    assert load_tokenizer(tmp_path).decode([5, 7, 5]) == reference.decode([5, 7, 5]) == "a  a"


@pytest.mark.parametrize("legacy", [True, False])
def test_a_folder_with_only_a_sentencepiece_model(tmp_path, llama2_model, legacy):
    (tmp_path / "tokenizer.model").write_bytes(llama2_model)
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "eos_token": "</s>",
        "legacy": legacy,
        "added_tokens_decoder": {"500": {"content": "<|im_end|>", "special": True}},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer, text = load_tokenizer(tmp_path), f"a{noise(-1, 2000)}"
    trained = sentencepiece.SentencePieceProcessor(model_proto=llama2_model)
    assert tokenizer.encode(text) == trained.encode(text, add_bos=True)
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.stop_tokens == {2, 500}
    turns = "the valley</s>the<|im_end|> I"
    assert tokenizer.encode(turns) == transformers.AutoTokenizer.from_pretrained(tmp_path).encode(
        turns
    )


def test_another_kind_of_sentencepiece_model_is_refused(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(train_sentencepiece(remove_extra_whitespaces=True))
    with pytest.raises(ModelError, match="only SentencePiece BPE without normalisation"):
        load_tokenizer(tmp_path)


@given(st.integers(0, 7000), st.binary(max_size=4), st.integers(0, 4) | st.just(9000))
def test_a_damaged_sentencepiece_model_gives_ids_or_a_model_error(
    tmp_path_factory, llama2_model, offset, inserted, removed
):
    folder = tmp_path_factory.mktemp("damaged")
    damaged = llama2_model[:offset] + inserted + llama2_model[offset + removed :]
    (folder / "tokenizer.model").write_bytes(damaged)
    try:
        assert load_tokenizer(folder).encode("the valley")
    except ModelError as error:
        assert "tokenizer.model" in str(error)  # noqa: PT017
