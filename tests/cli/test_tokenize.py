import json

import gguf
import pytest
import transformers

from support.commands import complaint, lahar, output
from support.families import edit_config
from support.models import add_vocabulary, finish_gguf, tiny_checkpoint

TEXT = " the rest\r\n日本 🌋<|im_end|>\n"


@pytest.mark.parametrize("text", [TEXT, ""])
def test_any_vocabulary_gives_its_ids_and_no_more(tmp_path, text):
    folder = edit_config(tiny_checkpoint(tmp_path / "other"), model_type="mamba")
    (folder / "model.safetensors").unlink()
    out = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "mamba")
    add_vocabulary(out, folder, "gpt-2", add_bos=True)
    expected = transformers.AutoTokenizer.from_pretrained("tiny").encode(
        text, add_special_tokens=False
    )
    for source in ("tiny", folder, finish_gguf(out)):
        assert json.loads(output(lahar("tokenize", source, stdin=text.encode()))) == expected


@pytest.mark.parametrize(
    ("stdin", "cause"), [(b"caf\xe9", "not UTF-8 at byte 3"), (bytes(2**24 + 1), "16 MiB")], ids=len
)
def test_what_is_not_a_text_is_refused(stdin, cause):
    assert cause in complaint(lahar("tokenize", "tiny", stdin=stdin))
