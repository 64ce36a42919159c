"""`/tokenize` and `/detokenize`. They take and give the fields of both llama.cpp and vLLM."""

from lahar.server.apis.reply import dump
from lahar.server.bodies import validated
from lahar.server.confinement import spend
from lahar.server.errors import ApiError
from lahar.server.intake import Json, Supplied
from lahar.server.preparing import TOKENIZING, Preparer
from lahar.server.schemas import ChatRequest

MAX_TOKENS = 2**20


def tokenize(fields: Json, preparer: Preparer, supplied: Supplied) -> str:
    """Unless it is told, it adds special tokens to vLLM's `prompt` and not to `content`."""
    if fields.get("parse_special") is False:
        raise ApiError("parse_special cannot be false", param="parse_special")
    match fields:
        case {"messages": list()}:
            text, adds = preparer.prompt_of(validated(ChatRequest, fields)), False
        case {"content": str(text)}:
            adds = bool(fields.get("add_special"))
        case {"prompt": str(text)}:
            adds = fields.get("add_special_tokens") is not False
        case _:
            raise ApiError("give a string as content or prompt, or give messages", param="content")
    ids = _encoded(preparer, text, adds)
    reply: Json = {"tokens": ids, "count": len(ids), "max_model_len": supplied.context}
    spell = preparer.model.tokenizer.spell
    if fields.get("with_pieces"):
        reply["tokens"] = [{"id": id, "piece": _piece(spell(id))} for id in ids]
    if fields.get("return_token_strs"):
        reply["token_strs"] = [spell(id).decode(errors="replace") for id in ids]
    return dump(reply)


def detokenize(fields: Json, preparer: Preparer, _: Supplied) -> str:
    ids = fields.get("tokens")
    if not (isinstance(ids, list) and all(type(id) is int for id in ids)):
        raise ApiError("tokens: expected a list of token ids", param="tokens")
    if len(ids) > MAX_TOKENS:
        raise _too_many("tokens")
    preparer.check_ids(ids, "tokens")
    tokenizer = preparer.model.tokenizer
    stream = tokenizer.stream(showing=tokenizer.special_ids)
    text = "".join(map(stream.push, ids)) + stream.flush()
    return dump({"content": text, "prompt": text})


def count_tokens(preparer: Preparer, request: ChatRequest) -> int:
    """Even of a prompt that is too long to run."""
    return len(_encoded(preparer, preparer.prompt_of(request), add_special=False))


def _encoded(preparer: Preparer, text: str, add_special: bool) -> list[int]:
    spend(TOKENIZING)
    if preparer.model.tokenizer.is_far_over(text, MAX_TOKENS):
        raise _too_many(None)
    return preparer.model.tokenizer.encode(text, add_special=add_special)


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def _too_many(param: str | None) -> ApiError:
    return ApiError(f"that is over the limit of {MAX_TOKENS:,} tokens; split it", param=param)
