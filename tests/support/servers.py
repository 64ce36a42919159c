"""A running `lahar serve`, and tiny models whose templates call tools."""

import http.client
import json
import re
import socket
from contextlib import contextmanager

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from support.commands import PATIENCE_S, Services, eventually
from support.models import tiny_checkpoint, tokenizer_of

HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"ignore_eos": True}

_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_CALLS = "{% for c in m.tool_calls or [] %}CALL{% endfor %}"
_TURNS = (
    "{{ bos_token }}" + _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{{ m.tool_call_id }}" + _CALLS + "<|im_end|>\n{% endfor %}<|im_start|>assistant\n\n"
)
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
_NAME, _ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_XML = (
    "<tool_call><function=" + _NAME + ">{% for key, value in c.function.arguments | items %}"
    "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>"
)
_FAMILIES = {
    "hermes": ("<tool_call>{{ c.function | tojson }}</tool_call>", []),
    "hermes-special": (
        "<tool_call>{{ c.function | tojson }}</tool_call>",
        ["<tool_call>", "</tool_call>"],
    ),
    "xml": (_XML, ["<tool_call>", "</tool_call>"]),
    "llama": ("<|start_header_id|>ipython{{ c.function | tojson }}", ["<|python_tag|>"]),
    "mistral": (_NINE + "[TOOL_CALLS][{{ c.function | tojson }}]", ["[TOOL_CALLS]"]),
    "mistral-named": (f"{_NINE}[TOOL_CALLS]{_NAME}[ARGS]{_ARGUMENTS}", ["[TOOL_CALLS]", "[ARGS]"]),
}
FAMILIES = list(_FAMILIES)


def calling_checkpoint(folder, family, context=4096):
    """Its special tokens for tools have ids from 272, and its vocabulary is padded beyond them."""
    call, special = _FAMILIES[family]
    tiny_checkpoint(folder, vocab_size=280, num_hidden_layers=2, max_position_embeddings=context)
    tokenizer = tokenizer_of(folder)
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TURNS.replace("CALL", call))
    return folder


class Server:
    def __init__(self, process, key="unused"):
        def port():
            assert process.poll() is None, process.log()
            return re.search(r"http://127\.0\.0\.1:(\d+)/v1", process.log())

        self.process = process
        self.port = int(eventually(port)[1])
        self.key = key
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=key,
            max_retries=0,
            timeout=PATIENCE_S,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def complete(self, prompt="hello", **options):
        return self.client.completions.create(model="any", prompt=prompt, **options)

    def request(self, path, body=None, headers=None):
        """The status and the text. It posts if there is a body."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=2 * PATIENCE_S)
        headers = {"Authorization": f"Bearer {self.key}"} if headers is None else headers
        try:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port))

    def post_without_reading(self, **fields):
        """The open socket. Its buffer is as small as the system allows."""
        body, client = json.dumps(fields).encode(), socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        client.connect(("127.0.0.1", self.port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        client.sendall(f"{head}\r\n\r\n".encode() + body)
        return client

    def status(self):
        return json.loads(self.request("/status")[1])

    def sequences(self):
        serving = self.status()["serving"]
        return serving["running"] + serving["waiting"]

    def metrics(self):
        return {
            "/".join([sample.name, *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families(self.request("/metrics")[1])
            for sample in family.samples
        }

    def wait_until_healthy(self):
        eventually(lambda: self.request("/health")[0] == 200)
        return self

    def wait_until_idle(self):
        eventually(lambda: not self.sequences() and not self.status()["serving"]["kv_tokens_used"])


@contextmanager
def serving(folder, *arguments, key="unused", device="cpu", **options):
    """With two workers. It must end cleanly, having logged no traceback."""
    with Services(folder) as services:
        flags = ["--port=0", "--workers=2", f"--device={device}"]
        server = Server(services.start("serve", *arguments, *flags, **options), key)
        with server.client:
            yield server.wait_until_healthy()
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        assert server.process.wait(PATIENCE_S) == 0
        assert not [process for process in family if process.is_running()]
        assert not re.search("Traceback|dropped a connection", server.process.log())


_THINKING = (
    "{{ reasoning_effort }}{{ motto }}{{ tools | tojson if tools }}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}" + _CALLS.replace("CALL", _FAMILIES["hermes"][0]) + "<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think></think>' if enable_thinking is false else '<think>' }}{% endif %}"
)


def thinking_checkpoint(folder, **options):
    """It calls as Hermes does, and its template opens the reasoning unless that is switched off."""
    tokenizer = tokenizer_of(calling_checkpoint(folder, "hermes", **options))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_THINKING)
    return folder


def script(folder, *tokens):
    """Fields under which a model repeats each token until a penalty drops it below the next."""
    ids = map(tokenizer_of(folder).token_to_id, tokens)
    bias = {str(id): 100 - 20 * rank for rank, id in enumerate(ids)}
    return {"logit_bias": bias, "temperature": 0, "frequency_penalty": 2}
