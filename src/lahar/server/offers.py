"""Reads from a request what its answer may be."""

import json

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from lahar.models.formats.offer import Function, Offer
from lahar.server.errors import ApiError
from lahar.server.schemas import ChatRequest, GenerationRequest, Tool


def holder_of(request: GenerationRequest) -> str | None:
    """The field that holds the answer's text to a form, if one does."""
    given = {
        "response_format": request.response_format.demanded,
        "json_schema": request.json_schema,
        "grammar": request.grammar or None,
        "regex": request.regex,
        "choice": request.choice,
    }
    holders = [name for name, value in given.items() if value is not None]
    # llama.cpp's clients send the two together.
    if holders == ["response_format", "json_schema"] and not request.response_format.json_schema:
        return "json_schema"
    if len(holders) > 1:
        raise ApiError(f"{holders[0]} and {holders[1]} cannot be used together", param=holders[1])
    return next(iter(holders), None)


def text_offer(request: GenerationRequest) -> Offer:
    match holder_of(request):
        case "response_format":
            format = request.response_format
            is_strict = bool(format.json_schema and format.json_schema.strict)
            return Offer(schema=format.demanded, is_strict=is_strict)
        case "json_schema":
            return Offer(schema=request.json_schema)
        case "grammar":
            return Offer(lark=_as_lark(request.grammar))
        case "regex":
            return Offer(lark=f"start: /{regex_to_lark(request.regex or '')}/")
        case "choice":
            texts = (json.dumps(text, ensure_ascii=False) for text in request.choice or ())
            return Offer(lark=f"start: CHOICE\nCHOICE: {' | '.join(texts)}")
    return Offer()


def chat_offer(request: ChatRequest, *, holds_every_call: bool) -> Offer:
    functions, choice = [tool.function for tool in request.tools], request.tool_choice
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("none", "auto"):
        raise ApiError("tool_choice asks for a function that is not in tools", param="tool_choice")
    text, is_required = text_offer(request), choice != "auto"
    if choice == "none" or not functions:
        return text
    if text.lark:
        param = holder_of(request)
        raise ApiError(f"{param} cannot be used with tools; set tool_choice to none", param=param)
    is_held = is_required or holds_every_call
    return Offer(
        [Function(f.name, f.parameters, is_held or f.strict, f.strict) for f in functions],
        is_required=is_required,
        only_one=isinstance(choice, Tool) or not request.parallel_tool_calls,
        schema=text.schema,
        is_strict=text.is_strict,
    )


def _as_lark(grammar: str) -> str:
    try:
        return grammar if is_lark_syntax(grammar) else gbnf_to_lark(grammar)
    except (MemoryError, RecursionError):
        raise
    except Exception as error:  # The converter raises nothing more specific.
        raise ApiError(f"grammar is not valid GBNF: {str(error)[:300]}", param="grammar") from None
