"""Vocabularies trained here in real models' schemes, against the programs that define them."""

import io
import json
import random

import gguf
import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lahar.models.model import load_tokenizer
from lahar.models.schemes import SCHEMES
from lahar.protocol.errors import ModelError
from support import llama_cpp
from support.models import finish_gguf

PIECES = [
    *["the", "The", "valley", "LAHAR", "mudFlow", "'s", "'LL", "'re", "don't", "a", "I"],
    *[" ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "/", ".", "...", "(", "_"],
    *["1", "42", "2024", "1234567", "½", "été", "Привет", "日本語", "火山", "🌋", "👩‍🔬"],
]
DEFAULT_SCHEMES = ["llama-bpe", "qwen2", "tekken"]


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
    return sorted(model["vocab"], key=model["vocab"].get), list(map(" ".join, model["merges"]))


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
    text = f"{noise(-1, 3000)}<think> {noise(-2, 20)}<|endoftext|>  "
    if pre == "tekken":
        # It splits words where the case changes, which llama.cpp sees only in ASCII.
        text = "".join(char for char in text if char.isascii() or not char.isalpha())
    tokenizer = load_tokenizer(path)
    ids = tokenizer.encode(text, add_special=False)
    assert ids == llama_cpp.tokenize(path, text)
    assert tokenizer.decode(ids) == text.replace("<|endoftext|>", "")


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
