"""The requests of OpenAI's Responses API."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from lahar.server.apis.origins import Translated, chat_request
from lahar.server.apis.reply import dump
from lahar.server.apis.response_store import not_stored
from lahar.server.bodies import refuse_unsupported
from lahar.server.errors import ApiError, unsupported
from lahar.server.intake import Json, Supplied
from lahar.server.prepared import Prepared
from lahar.server.preparing import Preparer

_UNSUPPORTED = {
    "background": (False,),
    "conversation": (),
    "logprobs": (False,),
    "n": (1,),
    "prompt": (),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
}
_OUR_PARAMS = {"messages": "input", "response_format": "text", "max_tokens": "max_output_tokens"}
_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "previous_response_id", "reasoning"),
    *("temperature", "text", "top_p"),
)
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})_\d+")
_MAX_REFERENCES = 4096
_LOGPROBS = "message.output_text.logprobs"


def references(fields: Json) -> list[str]:
    """The stored responses that it names, with the previous one first."""
    previous = fields.get("previous_response_id")
    ids = [previous[:100]] if isinstance(previous, str) else []
    items = fields["input"] if isinstance(fields.get("input"), list) else []
    ids += [_owner_of(item["id"]) for item in items if _is_reference(item)]
    return list(dict.fromkeys(ids))[:_MAX_REFERENCES]


def prepare_response(fields: Json, preparer: Preparer, supplied: Supplied) -> Prepared:
    refuse_unsupported(fields, _UNSUPPORTED)
    if isinstance(include := fields.get("include"), list) and _LOGPROBS in include:
        raise unsupported("include", "use /v1/chat/completions", what=_LOGPROBS)
    items = list(_items(fields, supplied))
    system = {"role": "system", "content": fields.get("instructions")}
    messages: list[Json] = []
    if system["content"]:
        messages.append(Translated("instructions", system, content=""))
    # The previous response's items come first, and have been checked.
    given = len(fields["input"]) if isinstance(fields.get("input"), list) else 0
    for at, item in enumerate(items, given - len(items)):
        _add_item(messages, item, f"input.{at}" if at >= 0 else "input")
    tools = fields.get("tools") or []
    if not isinstance(tools, list):
        raise ApiError("tools: expected a list", param="tools")
    grouped = dict(_in_namespaces(tools))
    functions = [_tool(f"tools.{at}", t) for at, t in enumerate(tools) if not _is_namespace(t)]
    ours = {
        "messages": messages,
        "tools": [*functions, *grouped.values()],
        "tool_choice": _tool_choice(fields.get("tool_choice")),
        "response_format": _format(fields),
    }
    try:
        request = chat_request(fields | ours)
        prepared = preparer.chat(request, supplied.context)
    except ApiError as error:
        error.param = _OUR_PARAMS.get(error.param or "", error.param)
        raise
    echoed = {name: fields.get(name) for name in _ECHOED} | {
        "parallel_tool_calls": request.parallel_tool_calls,
        "tool_choice": fields.get("tool_choice") or "auto",
        "tools": tools,
    }
    kept = {name: dump(value) for name, value in echoed.items()}
    kept["namespaces"] = dump([*grouped])
    return replace(
        prepared, kept=kept | ({} if fields.get("store") is False else {"input": dump(items)})
    )


def _format(fields: Json) -> object:
    match fields:
        case {"text": {"format": format}} if format:
            return format
    return fields.get("response_format")


def _items(fields: Json, supplied: Supplied) -> Iterator[object]:
    """The whole conversation. The instructions of earlier responses are no part of it."""

    @cache
    def output_of(id: str) -> dict[str, Json]:
        response = supplied.stored[id][1] if id in supplied.stored else '{"output": []}'
        return {item["id"]: item for item in json.loads(response)["output"]}

    if previous := fields.get("previous_response_id"):
        if not (isinstance(previous, str) and previous in supplied.stored):
            raise not_stored(str(previous), "previous_response_id")
        yield from json.loads(supplied.stored[previous][0])
        yield from output_of(previous).values()
    given = fields.get("input", [] if previous else None)
    if not isinstance(given, str | list) or not (given or previous or given == ""):
        raise ApiError("input: expected a string, or a list of items", param="input")
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        if _is_reference(item) and not (item := output_of(_owner_of(id := item["id"])).get(id)):
            raise not_stored(id, "input")
        yield item


def _is_reference(item: object) -> bool:
    match item:
        case {"type": "item_reference", "id": str()}:
            return True
        case {"id": str(), **rest}:
            return not rest
    return False


def _owner_of(item_id: str) -> str:
    found = _ITEM_ID.fullmatch(item_id)
    return f"resp_{found[1]}" if found else ""


def _add_item(messages: list[Json], item: object, origin: str) -> None:
    """The items of one turn of the assistant's become one message."""

    def turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            fields = {"role": "assistant", "content": [], "tool_calls": []}
            messages.append(Translated(origin, fields))
        return messages[-1]

    match item:
        case {"type": "function_call", **call}:
            if call.get("namespace"):
                call["name"] = f"{call['namespace']}.{call.get('name')}"
            called = {"id": call.get("call_id"), "function": Translated(origin, call)}
            turn()["tool_calls"].append(Translated(origin, called, id="call_id"))
        case {"type": "function_call_output", **result}:
            id, content = result.get("call_id"), result.get("output")
            message = {"role": "tool", "tool_call_id": id, "content": content}
            messages.append(Translated(origin, message, tool_call_id="call_id", content="output"))
        case {"type": "reasoning", **thought}:
            parts = thought.get("content") or thought.get("summary")
            texts = (
                (p.get("text") for p in parts if isinstance(p, dict))
                if isinstance(parts, list)
                else ()
            )
            turn()["content"] += [{"type": "reasoning", "text": text} for text in texts]
        case {"type": kind} if kind not in ("message", None):
            raise unsupported("input", "leave it out", what=f"the item type {str(kind)[:60]}")
        case {"role": "assistant", "content": content}:
            turn()["content"] += content if isinstance(content, list) else [content or ""]
        case {"role": role, "content": content}:
            messages.append(Translated(origin, {"role": role, "content": content}))
        case _:
            raise ApiError(f"{origin}: a message needs a role and content", param="input")


def _is_namespace(tool: object) -> bool:
    match tool:
        case {"type": "namespace", "name": str(), "tools": list(members)}:
            return all(isinstance(member, dict) for member in members)
    return False


def _in_namespaces(tools: list[Json]) -> Iterator[tuple[tuple[str, str], object]]:
    """The model sees each as one function, with a dot between the two names."""
    for at, namespace in enumerate(tools):
        for inner, tool in enumerate(namespace["tools"] if _is_namespace(namespace) else ()):
            names = namespace["name"], str(tool.get("name") or "")
            yield names, _tool(f"tools.{at}.tools.{inner}", tool | {"name": ".".join(names)})


def _tool(origin: str, tool: object) -> object:
    match tool:
        case {"type": kind} if kind != "function":
            raise unsupported(
                "tools", "offer only functions", what=f"the tool type {str(kind)[:60]}"
            )
        case {"function": dict(function), **rest}:
            return Translated(origin, {**rest, "function": function})
        case dict():
            return {"function": Translated(origin, tool)}
    raise ApiError(f"{origin}: expected an object", param="tools")


def _tool_choice(choice: object) -> object:
    match choice:
        case {"type": "function", "name": name}:
            return {"function": {"name": name}}
    return choice
