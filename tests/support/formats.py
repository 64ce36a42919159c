"""Small templates of our own, in the chat formats that have reasoning."""

import json
from typing import NamedTuple

from support.models import tokenizer_of
from support.servers import calling_checkpoint

Q = '<|"|>'
CALLS, END_CALLS, CALL, END_CALL, SEP = (
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)


class Family(NamedTuple):
    format: str
    tags: list[str]
    """The first two begin and end its reasoning."""
    opening: str
    """What the prompt ends with."""
    turn: str
    """A template of what the model writes, given the message `m`."""


def each_call(text):
    return "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + text + "{% endfor %}"


def each_argument(text):
    return "{% for k, v in f.arguments.items() %}" + text + "{% endfor %}"


THINK = ["<think>", "</think>"]
THOUGHT = "{{ m.reasoning_content }}</think>{{ m.content }}"
BARE = "{{ v if v is string else v | tojson }}"
GLM_TAGS = [f"<{end}{tag}>" for tag in ("tool_call", "arg_key", "arg_value") for end in ("", "/")]
GLM = "<tool_call>{{ f.name }}~" + each_argument(
    "<arg_key>{{ k }}</arg_key>~<arg_value>" + BARE + "</arg_value>~"
)
GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k in v | sort %}{{ k }}:{{ show(v[k]) }}{{ "," * (not loop.last) }}{% endfor %}}'
    '{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ "," * (not loop.last) }}{% endfor %}]'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
FAMILIES = {
    "gemma": Family(
        "Gemma4",
        ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", Q],
        "",
        GEMMA_VALUE
        + "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{{ m.content }}"
        + each_call("<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>"),
    ),
    "harmony": Family(
        "Harmony",
        ["<|channel|>", "<|end|>", "<|start|>", "<|message|>", "<|constrain|>", "<|call|>"],
        "",
        "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
        "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"
        "{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
    ),
    "glm": Family(
        "Glm",
        THINK + GLM_TAGS,
        "<think>",
        THOUGHT + each_call(GLM.replace("~", "") + "</tool_call>"),
    ),
    "glm-4.5": Family(
        "Glm",
        THINK + GLM_TAGS,
        "<think>",
        THOUGHT + each_call('{{ "\n" }}' + GLM.replace("~", "\n") + "</tool_call>"),
    ),
    "qwen3.5": Family(
        "QwenCoder",
        THINK + GLM_TAGS[:2],
        "<think>\n",
        THOUGHT
        + each_call(
            '{{ "\n" }}<tool_call>\n<function={{ f.name }}>\n'
            + each_argument("<parameter={{ k }}>\n" + BARE + "\n</parameter>\n")
            + "</function>\n</tool_call>"
        ),
    ),
    **{
        name: Family(
            format,
            [*THINK, CALLS, END_CALLS, CALL, END_CALL, SEP],
            "<think>",
            THOUGHT
            + ("{% if m.tool_calls %}" + CALLS)
            + each_call(CALL + call + END_CALL + gap)
            + (END_CALLS + "{% endif %}"),
        )
        for name, format, call, gap in [
            ("deepseek-3.1", "DeepSeek", "{{ f.name }}" + SEP + "{{ f.arguments }}", ""),
            (
                "deepseek-3",
                "DeepSeekFenced",
                "function" + SEP + "{{ f.name }}\n```json\n{{ f.arguments }}\n```",
                '{{ "\n" * (not loop.last) }}',
            ),
        ]
    },
}


def checkpoint(folder, name, are_special=True):
    family = FAMILIES[name]
    tokenizer = tokenizer_of(calling_checkpoint(folder, "hermes"))
    (tokenizer.add_special_tokens if are_special else tokenizer.add_tokens)(family.tags)
    tokenizer.save(str(folder / "tokenizer.json"))
    opening = "<|im_start|>assistant{{ " + json.dumps(family.opening) + " }}"
    (folder / "chat_template.jinja").write_text(
        "{{ reasoning_effort }}{{ tools | tojson }}{% for m in messages %}"
        "{% if m.role == 'assistant' %}" + opening + family.turn + "{% else %}"
        "<|im_start|>{{ m.role }} {{ m.content }}{% endif %}<|im_end|>{% endfor %}" + opening
    )
    return folder


def turn(content="", calls=(), reasoning="Hm, 火."):
    listed = [
        {"id": str(n), "function": {"name": "f", "arguments": arguments}}
        for n, arguments in enumerate(calls)
    ]
    fields = {"content": content, "reasoning_content": reasoning, "tool_calls": listed}
    return {"role": "assistant", **fields}
