"""Llama 3: `{"name": NAME, "parameters": {…}}`, first in the answer or after `<|python_tag|>`."""

from lahar.models.formats.json_calls import JsonFormat


class Llama(JsonFormat):
    signs = ("<|start_header_id|>", "ipython")
    tags = ("<|python_tag|>",)
    opener = "<|python_tag|>"
    call = '{"name": "NAME", "parameters": ARGUMENTS}'
    may_be_bare = True
    after = ";"
