"""Arranges earlier calls and their results. Most templates show no ids, and go by order."""

from collections import defaultdict, deque
from itertools import pairwise

from lahar.models.formats.history import Message, as_object, calls_in, with_arguments


def rounds(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message, with the results of its calls. A result that follows no call stands alone."""
    found: list[tuple[Message, list[Message]]] = []
    # A result may come late, after the user has spoken.
    by_id: dict[str | None, list[Message]] = {}
    for message in _with_callers_joined(messages):
        is_result, id = message["role"] == "tool", message.get("tool_call_id")
        if is_result and id in by_id:
            by_id[id].append(message)
        elif is_result and found and "tool_calls" in found[-1][0]:
            found[-1][1].append(message)
        else:
            found.append((message, []))
            by_id |= {call["id"]: found[-1][1] for call in calls_in(message) if call["id"]}
    return found


def by_call(message: Message, results: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each call with its result, found by id, else by name, else by place.

    The last call also gets any results that are left over.
    """
    calls = [(call, list[Message]()) for call in calls_in(message)]
    # Every result has the same role, so that pass goes by place.
    for key in ("tool_call_id", "name", "role"):
        if not results:
            break
        unanswered: dict[str | None, deque[list[Message]]] = defaultdict(deque)
        for call, own in calls:
            sign = {"tool_call_id": call["id"], "name": call["function"]["name"], "role": "tool"}
            if sign[key] and not own:
                unanswered[sign[key]].append(own)
        left: list[Message] = []
        for result in results:
            waiting = unanswered[result.get(key)]
            (waiting.popleft() if waiting else left).append(result)
        results = left
    if results:
        calls[-1][1].extend(results)
    return calls


def in_call_order(messages: list[Message]) -> list[Message]:
    ordered = []
    for message, results in rounds(messages):
        ordered += [message, *(result for _, own in by_call(message, results) for result in own)]
    return ordered


def one_call_each(messages: list[Message]) -> list[Message]:
    """For a template that has one call in a message, and takes a result for the last call's."""
    split = []
    for message, results in rounds(messages):
        turn = message
        for call, own in by_call(message, results):
            split += [turn | {"tool_calls": [call]}, *own]
            turn = {"role": "assistant", "content": ""}
        if not calls_in(message):
            split.append(message)
    return split


def with_whole_turns(messages: list[Message]) -> list[Message]:
    """Some templates refuse an empty turn, half a call, or several calls at once."""
    whole = [with_arguments(message, as_object) for message in one_call_each(messages)]
    return [
        m | {"content": " "}
        if m["role"] == "assistant" and not (m["content"] or calls_in(m))
        else m
        for m in whole
    ]


def with_calls_concluded(messages: list[Message]) -> list[Message]:
    """Some templates let the user speak only after an answer, but users interrupt their agents."""
    concluded = messages[:1]
    for last, message in pairwise(messages):
        if message["role"] == "user" and (last["role"] == "tool" or calls_in(last)):
            concluded.append({"role": "assistant", "content": " "})
        concluded.append(message)
    return concluded


def _with_callers_joined(messages: list[Message]) -> list[Message]:
    """Some clients send each call of an answer, and the text after it, as a message of its own."""
    turns: list[Message] = []
    start = None  # Where the calls begin, if only the assistant has spoken since.
    for message in messages:
        if message["role"] == "tool" and start is not None:
            turns[start:] = [_joined(turns[start:])]
        if message["role"] != "assistant":
            start = None
        elif start is None and calls_in(message):
            start = len(turns)
        turns.append(message)
    return turns


def _joined(run: list[Message]) -> Message:
    joined = run[0] | {"tool_calls": [call for message in run for call in calls_in(message)]}
    for key in ("content", "reasoning_content"):
        if texts := [message[key] for message in run if message.get(key)]:
            joined[key] = "\n\n".join(texts)
    return joined
