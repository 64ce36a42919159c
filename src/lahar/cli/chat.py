"""`lahar chat`."""

import secrets
from typing import Annotated

from typer import Option

from lahar.cli import options
from lahar.cli.run import DEFAULT_SAMPLING
from lahar.cli.session import Room, Where, open_session
from lahar.models import Model
from lahar.scheduler.reports.timings import Timings

_REMOTE_CONTEXT = 8192


def chat(
    source: options.ModelSource,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system prompt.")] = None,
    thinking: options.Thinking = None,
    raw: options.Raw = False,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    top_k: options.TopK = None,
    min_p: options.MinP = None,
    seed: options.Seed = None,
    speculation: options.Speculation = True,
    context: options.Context = None,
    kv_cache: options.KvCache = None,
    workers: options.Workers = None,
    connect: options.Connect = None,
    key_file: options.KeyFile = None,
    device: options.Device = None,
    out: options.Out = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object for each turn.")] = False,
) -> None:
    """Talk to a model. Ctrl-C stops an answer, and Ctrl-D ends. Each piped line is a turn."""
    from lahar.cli.conversation import Conversation
    from lahar.cli.terminal import Terminal
    from lahar.cli.turns import Turns

    where, model = (
        Where(connect, workers, device, key_file),
        Model(source, kv_cache=kv_cache or "f16", drafts=bool(speculation)),
    )
    sampling = options.sampling_from(
        {**DEFAULT_SAMPLING, **model.sampling_defaults},
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        seed=secrets.randbits(32) if seed is None else seed,
    )
    stops = model.tokenizer.stop_tokens
    settings = {"sampling": sampling, "stop_tokens": stops, "speculate": bool(speculation)}
    conversation = Conversation(model.tokenizer, system, thinking, raw)
    terminal, timings = Terminal(), Timings(out) if out else None
    room = Room(min(model.context_length, _REMOTE_CONTEXT), may_grow_to=model.context_length)
    room = Room(context, least_context=context) if context else room

    async def converse() -> None:
        async with (
            open_session(where) as session,
            session.generating(model, kv_cache, room, timings) as program,
        ):
            turns = Turns(program, conversation, terminal, settings, as_json)
            await turns.take_all(context, max_tokens)

    terminal.run(converse)
    if timings:
        timings.print_summary()
