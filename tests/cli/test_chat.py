"""`lahar chat`, from a pipe and at a terminal."""

import json
import os
import pty
import select
import subprocess
import sys

import psutil
import pytest

from support.commands import LAHAR, complaint, eventually, lahar, output
from support.models import read_safetensors, tiny_gguf, tokenizer_of, write_safetensors
from support.servers import thinking_checkpoint

GREEDY = ["--device=cpu", "--temperature=0"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return thinking_checkpoint(tmp_path_factory.mktemp("chat"), context=32768)


def turns(folder, stdin, *flags):
    printed = output(lahar("chat", folder, *GREEDY, "--json", "-n8", *flags, stdin=stdin))
    found = [json.loads(line) for line in printed.splitlines()]
    decode = tokenizer_of(folder).decode
    return [t | {"prompt": decode(t["prompt_tokens"], skip_special_tokens=False)} for t in found]


def test_each_piped_line_is_a_turn_and_earlier_ones_are_cached(folder):
    lines = f"{'é' * 40}\r\n\r\nmore\r\n".encode("utf-16")
    first, second = turns(folder, lines, "--system=Be brief.", "--no-thinking")
    history = f"<|im_start|>system\nBe brief.<|im_end|><|im_start|>user\n{'é' * 40}<|im_end|>"
    assert first["prompt"] == f"{history}<|im_start|>assistant\n<think></think>"
    assert second["prompt"].startswith(f"{history}<|im_start|>assistant\n{first['text']}<|im_end|>")
    assert (first["cached_tokens"], second["cached_tokens"]) == (0, 64)


def test_old_turns_are_forgotten_when_the_context_is_full(folder):
    found = turns(folder, b"".join(b"question %d\n" % n for n in range(8)), "--context=160")
    assert ("question 0" in found[1]["prompt"], "question 0" in found[-1]["prompt"]) == (
        True,
        False,
    )
    assert [f"question {n}" in turn["prompt"] for n, turn in enumerate(found)] == [True] * 8
    assert all(turn["reasoning"] and not turn["text"] for turn in found[:1])


def test_a_model_without_a_template_is_refused(tmp_path):
    assert "use --raw" in complaint(lahar("chat", tiny_gguf(tmp_path / "m.gguf"), *GREEDY))


def test_at_a_terminal_lines_are_edited_and_ctrl_c_stops_only_the_answer(tmp_path):
    folder = thinking_checkpoint(tmp_path, context=32768)
    weights = {name: w.copy() for name, w in read_safetensors(folder / "model.safetensors")}
    # It never picks a stop token, so no answer ends before its Ctrl-C arrives.
    weights["lm_head.weight"][[1, 3]] = 0
    write_safetensors(folder / "model.safetensors", weights)
    ours, theirs = pty.openpty()
    adopt = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", adopt, *LAHAR, "chat", folder, *GREEDY, "-n999"]
    env = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    shown, edited = bytearray(), len(turns(folder, b"b")[0]["prompt_tokens"])

    def wait_for(text):
        def has_come():
            shown.extend(os.read(ours, 2**16) if select.select([ours], [], [], 0)[0] else b"")
            return text in shown

        eventually(has_come)
        before, _, shown[:] = shown.partition(text)
        return before

    def at_the_prompt(keys):
        wait_for(b"> ")
        eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        os.write(ours, keys)

    with subprocess.Popen(command, stdin=theirs, env=env) as process:
        try:
            at_the_prompt(b"\x03")
            wait_for(b"Ctrl-D ends")
            for keys, prompt_tokens in [
                (b"ab\x1b[D\x7f\r", b"of %d prompt" % edited),
                (b"c\r", b"prompt"),
            ]:
                at_the_prompt(keys)
                for _ in range(3):
                    wait_for(b"\x1b[2m")
                os.write(ours, b"\x03")
                assert b"999 tokens" not in wait_for(prompt_tokens)
            at_the_prompt(b"d\r")
            assert b"999 tokens" in wait_for(b"prompt")
            at_the_prompt(b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
