import json
import time
from pathlib import Path

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from lahar.models import Model
from lahar.protocol.errors import ModelError
from support import llama_cpp
from support.models import (
    SMOLLM2,
    TINY_SPECIAL_TOKENS,
    folder_to_gguf,
    smollm2_folder,
    smollm2_gguf,
    tiny_checkpoint,
)

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
PIECES = [
    "the",
    " ",
    "  ",
    "\n",
    "\r\n",
    "'LL",
    "'re",
    "12",
    "1212",
    "a",
    "in",
    "é",
    "日本",
    "🌋",
    ".",
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join)
CHAT = [
    {"role": "system", "content": "Be <b>brief</b>."},
    {"role": "user", "content": " Où est 日本? "},
    {"role": "assistant", "content": "East."},
    {"role": "user", "content": "Thanks 🌋"},
]
WORDS = ["▁t", "he", "▁the", "in", "th", "▁a", "▁in", "12", "▁▁", "▁▁▁", "▁▁▁▁", *"▁thein12aé"]
SENTENCEPIECE = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def as_gguf(folder, **options):
    return Model(folder_to_gguf(folder, folder / "m.gguf", **options)).tokenizer


def sentencepiece_gguf(folder, **metadata):
    vocabulary = {
        "model": "llama",
        "tokens": SENTENCEPIECE,
        "token_type": [2, 3, 3] + [6] * 256 + [1] * len(WORDS),
        "scores": [-1e9 if set(t) == {"▁"} else -float(id) for id, t in enumerate(SENTENCEPIECE)],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return as_gguf(
        folder, metadata={f"tokenizer.ggml.{k}": v for k, v in (vocabulary | metadata).items()}
    )


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    """The reference, then Lahar's tokenizers for the same vocabulary."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("byte_level"))
    return (
        transformers.AutoTokenizer.from_pretrained(folder),
        Model(folder).tokenizer,
        as_gguf(folder),
    )


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("sentencepiece"))
    from_gguf = sentencepiece_gguf(folder)
    reference = transformers.LlamaTokenizer({t: id for id, t in enumerate(SENTENCEPIECE)}, [])
    reference.save_pretrained(folder)
    return reference, Model(folder).tokenizer, from_gguf


@quick
@given(TEXTS, st.booleans())
def test_byte_level_ids_are_those_of_transformers(byte_level, text, add_special):
    reference, *ours = byte_level
    for tokenizer in ours:
        ids = tokenizer.encode(f"{text}<|im_end|>", add_special=add_special)
        assert ids == reference.encode(f"{text}<|im_end|>", add_special_tokens=add_special)
        assert tokenizer.decode(ids) == text


@quick
@given(st.lists(st.integers(0, 280), max_size=12))
def test_any_ids_stream_to_the_text_of_transformers(byte_level, ids):
    reference, *ours = byte_level
    for tokenizer in ours:
        stream = tokenizer.stream()
        streamed = "".join(map(stream.push, ids)) + stream.flush()
        assert streamed == tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True)


def test_a_split_character_comes_with_its_last_byte(byte_level):
    stream = byte_level[1].stream()
    assert [stream.push(id) for id in byte_level[1].encode("🌋")] == ["", "", "", "", "🌋"]


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("", "<s>"),
        ("the tin", "<s> ▁the ▁t in"),
        (" a", "<s> ▁ ▁a"),
        ("a       in", "<s> ▁a ▁▁▁▁ ▁▁ ▁in"),
        ("é日</s>the", "<s> ▁ é <0xE6> <0x97> <0xA5> </s> ▁the"),
    ],
)
def test_sentencepiece_pieces_are_those_of_llama_tokenize(sentencepiece, text, pieces):
    assert [SENTENCEPIECE[id] for id in sentencepiece[2].encode(text)] == pieces.split()


@quick
@given(TEXTS.filter(lambda text: "▁" not in text))
def test_sentencepiece_drops_only_the_space_that_it_added(sentencepiece, text):
    reference, *ours = sentencepiece
    ids = ours[1].encode(text)
    for tokenizer in ours:
        stream = tokenizer.stream()
        streamed = "".join(map(stream.push, ids)) + stream.flush()
        assert streamed == text == reference.decode(ids, skip_special_tokens=True)


def test_sentencepiece_without_a_space_prefix(tmp_path):
    tokenizer = sentencepiece_gguf(tiny_checkpoint(tmp_path), add_space_prefix=False)
    assert tokenizer.encode(" the") == [1, SENTENCEPIECE.index("▁the")]
    assert tokenizer.decode(tokenizer.encode(" the")) == " the"


@pytest.mark.parametrize(
    ("pre", "pattern"), [("llama-bpe", TikTokenConverter().pattern), ("qwen2", PRETOKENIZE_REGEX)]
)
def test_words_are_split_as_in_transformers(tmp_path, pre, pattern):
    steps = tokenizers.pre_tokenizers
    text = "It'S 1234567 o'clock,\r\n\r\n  (the end)...\n\tdon't   stop日本語 🌋🌋 \n" * 2
    reference = tokenizers.Tokenizer(tokenizers.models.BPE())
    # Trained on the unsplit text, so that merges would cross any boundary that is missed.
    reference.pre_tokenizer = to_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        initial_alphabet=to_bytes.alphabet(),
        special_tokens=TINY_SPECIAL_TOKENS,
        show_progress=False,
    )
    reference.train_from_iterator([text[start : start + 5] for start in range(len(text))], trainer)
    reference.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex(pattern), "isolated"), to_bytes]
    )
    reference.model.ignore_merges = pre == "llama-bpe"
    reference.save(str(tiny_checkpoint(tmp_path) / "tokenizer.json"))
    assert as_gguf(tmp_path, pre=pre).encode(text, add_special=False) == reference.encode(text).ids


def test_a_long_run_of_one_letter_is_quick(byte_level, sentencepiece):
    start = time.process_time()
    for tokenizer in (*byte_level[1:], *sentencepiece[1:]):
        assert tokenizer.decode(tokenizer.encode("l" * 131_072)) == "l" * 131_072
    assert time.process_time() - start < 10


def test_undecodable_command_line_bytes_become_replacement_characters(byte_level):
    assert byte_level[1].encode("a\udcff") == byte_level[1].encode("a\ufffd")


TEMPLATE = """
{{- bos_token }}{{ strftime_now("%%") }}
{% if tools is not none %}tools{% endif %}
{% for message in messages %}
    {% if message.role == "system" %}{{ message | tojson }}{% continue %}{% endif %}
    {%- generation %} {{ message.content | trim }}{{ eos_token }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}Answer:{% endif %}
"""


@pytest.mark.parametrize("add_bos", [True, False])
@pytest.mark.parametrize("template", [None, TEMPLATE, "{{ messages[-1].content }}"])
def test_chat_ids_are_those_of_transformers(tmp_path, add_bos, template):
    folder = tiny_checkpoint(tmp_path)
    edit_json(folder / "tokenizer_config.json", add_bos_token=add_bos)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    expected = reference.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    metadata = {"tokenizer.chat_template": reference.chat_template}
    assert Model(folder).tokenizer.encode_chat(CHAT) == expected
    assert as_gguf(folder, add_bos=add_bos, metadata=metadata).encode_chat(CHAT) == expected
    assert expected.count(reference.bos_token_id) <= 1


@pytest.mark.parametrize("add_bos", [True, False])
@pytest.mark.parametrize("turn", ["<start_of_turn>", "<|start_header_id|>", "[INST]"])
def test_a_gguf_gets_back_the_bos_that_its_export_took_from_the_template(tmp_path, turn, add_bos):
    folder = tiny_checkpoint(tmp_path)
    stripped = "  {% for m in messages %}" + turn + "{{ m.content }}{% endfor %}"
    original = "{{ bos_token }}" + stripped.lstrip()
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    for template in (original, stripped):
        meant = original if add_bos else template
        expected = reference.apply_chat_template(CHAT, chat_template=meant, return_dict=False)
        tokenizer = as_gguf(folder, add_bos=add_bos, metadata={"tokenizer.chat_template": template})
        assert tokenizer.encode_chat(CHAT) == expected


def test_tokens_that_only_the_config_lists_are_added_as_in_transformers(tmp_path):
    listed = {
        "273": {"content": "<mark>", "special": True},
        "272": {"content": "<think>", "special": False, "rstrip": True},
    }
    edit_json(tiny_checkpoint(tmp_path) / "tokenizer_config.json", added_tokens_decoder=listed)
    reference, ours = (
        transformers.AutoTokenizer.from_pretrained(tmp_path),
        Model(tmp_path).tokenizer,
    )
    ids = reference.encode("<think> a<mark>")
    assert {272, 273} < set(ids)
    assert ours.encode("<think> a<mark>") == ids
    assert ours.decode(ids) == reference.decode(ids, skip_special_tokens=True)


def test_a_bpe_gguf_takes_no_space_prefix_as_in_llama_cpp(tmp_path):
    ours = as_gguf(tiny_checkpoint(tmp_path), metadata={"tokenizer.ggml.add_space_prefix": True})
    assert ours.encode("the a", add_special=False) == llama_cpp.tokenize(
        tmp_path / "m.gguf", "the a"
    )


def test_gemmas_eos_ends_a_text_though_its_file_declares_the_end_of_a_turn(tmp_path):
    tokens = ["<eos>", "<bos>", "<end_of_turn>", *SENTENCEPIECE[3:]]
    kinds = [3, 3, 3] + [6] * 256 + [1] * len(WORDS)
    tokenizer = sentencepiece_gguf(tiny_checkpoint(tmp_path), tokens=tokens, token_type=kinds)
    assert tokenizer.stop_tokens == {0, 2}


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        (None, "no chat template; use --raw"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ([{"name": "default", "template": "{% if %}"}], "chat template failed"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_chat_template_trouble_is_explained(tmp_path, template, complaint):
    edit_json(tiny_checkpoint(tmp_path) / "tokenizer_config.json", chat_template=template)
    with pytest.raises(ModelError, match=complaint):
        Model(tmp_path).tokenizer.encode_chat(CHAT)


def test_stop_tokens_come_from_every_place_that_declares_them(tmp_path):
    folder = tiny_checkpoint(tmp_path, eos_token_id=7)
    assert as_gguf(folder, metadata={"tokenizer.ggml.eot_token_id": 8}).stop_tokens == {1, 3, 8}
    (folder / "generation_config.json").write_text('{"eos_token_id": [8, 9]}')
    assert Model(folder).tokenizer.stop_tokens == {1, 3, 7, 8, 9}


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("pre", "chatglm-bpe", "chatglm-bpe"),
        ("model", "bert", "bert"),
        ("merges", ["not there"], "damaged vocabulary"),
        ("merges", ["<|im_start|> <|im_end|>"], "damaged vocabulary"),
        ("token_type", [1], "one entry for each token"),
    ],
)
def test_an_unsupported_vocabulary_spares_the_graph(tmp_path, key, value, complaint):
    metadata = {f"tokenizer.ggml.{key}": value}
    model = Model(folder_to_gguf(tiny_checkpoint(tmp_path), tmp_path / "m.gguf", metadata=metadata))
    model.graph.validate()
    with pytest.raises(ModelError, match=complaint):
        model.tokenizer.encode("")


def test_an_unsupported_decoder_is_named(tmp_path):
    decoder = {"type": "BPEDecoder", "suffix": "</w>"}
    edit_json(tiny_checkpoint(tmp_path) / "tokenizer.json", decoder=decoder)
    with pytest.raises(ModelError, match="BPEDecoder"):
        Model(tmp_path).tokenizer.encode("")


@pytest.mark.hub
def test_smollm2_gives_the_reference_prompts_and_texts(tmp_path):
    lines = (Path(__file__).parents[1] / "data" / "smollm2-greedy.jsonl").read_bytes().splitlines()
    reference = tokenizers.Tokenizer.from_file(str(smollm2_folder() / "tokenizer.json"))
    text = "".join(a + b for a in PIECES for b in PIECES)
    for source in (SMOLLM2, smollm2_gguf(tmp_path / "m.gguf")):
        tokenizer = Model(source).tokenizer
        assert tokenizer.stop_tokens == {0, 2}
        assert tokenizer.encode(text) == reference.encode(text).ids
        for case in map(json.loads, lines):
            chat = [{"role": "user", "content": case["prompt"]}]
            ids = tokenizer.encode(case["prompt"]) if case["raw"] else tokenizer.encode_chat(chat)
            assert ids == case["prompt_tokens"]
            assert tokenizer.decode(case["tokens"]) == case["text"]
