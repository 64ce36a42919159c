"""`lahar run`."""

import json
import secrets
import time
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import trio
from typer import Argument

from lahar.cli import options
from lahar.cli.session import Room, Where, open_session
from lahar.cli.stdin import read_stdin
from lahar.models import Model
from lahar.protocol.errors import LaharError
from lahar.protocol.steps import Sampling
from lahar.scheduler.reports.report import measure
from lahar.scheduler.reports.timings import Timings

DEFAULT_SAMPLING = {"temperature": 0.8, "top_p": 0.95}

_DEFAULT_MAX_TOKENS = 2048


@dataclass(frozen=True)
class _Question:
    prompt: str
    raw: bool
    max_tokens: int
    context: int | None
    sampling: Sampling
    speculates: bool
    kv_cache: str | None


def run(
    source: options.ModelSource,
    prompt: Annotated[
        str, Argument(metavar="PROMPT", help="The text, or - to read it from stdin.")
    ],
    raw: options.Raw = False,
    max_tokens: options.MaxTokens = _DEFAULT_MAX_TOKENS,
    temperature: options.Temperature = DEFAULT_SAMPLING["temperature"],
    top_p: options.TopP = DEFAULT_SAMPLING["top_p"],
    top_k: options.TopK = 0,
    min_p: options.MinP = 0.0,
    seed: options.Seed = None,
    speculation: options.Speculation = True,
    context: options.Context = None,
    kv_cache: options.KvCache = None,
    workers: options.Workers = None,
    connect: options.Connect = None,
    key_file: options.KeyFile = None,
    device: options.Device = None,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Stream a model's answer, then show where the time went."""
    seed = secrets.randbits(32) if seed is None else seed
    sampling = options.sampling_from(
        temperature=temperature, top_p=top_p, top_k=top_k, min_p=min_p, seed=seed
    )
    where = Where(connect, workers, device, key_file)
    text, most = read_stdin() if prompt == "-" else prompt, max_tokens or _DEFAULT_MAX_TOKENS
    question = _Question(text, raw, most, context, sampling, bool(speculation), kv_cache)
    model, timings = (
        Model(source, kv_cache=kv_cache or "f16", drafts=bool(speculation)),
        Timings(out),
    )
    result = trio.run(partial(_answer, model, question, where, timings, echo=not as_json))
    if as_json:
        print(json.dumps(result))
    else:
        print(flush=True)
        timings.print_summary()


async def _answer(
    model: Model, question: _Question, where: Where, timings: Timings, *, echo: bool
) -> dict[str, Any]:
    async with open_session(where) as session:
        prompt = await trio.to_thread.run_sync(_encode, model, question, abandon_on_cancel=True)
        context = _context(model, question, len(prompt))
        room = Room(context, least_context=question.context or len(prompt) + 1)
        tokenizer = model.tokenizer
        stream = tokenizer.stream()
        if question.raw:
            # A continuation keeps its leading space, and can finish the prompt's last character.
            for token in prompt:
                stream.push(token)
        tokens, pieces, arrivals_ns = [], [], []
        async with session.generating(model, question.kv_cache, room, timings) as program:
            asked_ns = time.perf_counter_ns()
            generation = program.generate(
                prompt,
                max_tokens=min(question.max_tokens, context - len(prompt)),
                sampling=question.sampling,
                stop_tokens=tokenizer.stop_tokens,
                speculate=question.speculates,
            )
            async for token in generation:
                arrivals_ns.append(time.perf_counter_ns() - asked_ns)
                timings.result_read()
                tokens.append(token)
                pieces.append(stream.push(token))
                if generation.finish_reason:
                    pieces[-1] += stream.flush()
                if echo:
                    print(pieces[-1], end="", flush=True)
    measured = measure(timings.graph, timings.measurements)
    return {
        "prompt_tokens": prompt,
        "tokens": tokens,
        "text": "".join(pieces),
        "finish_reason": generation.finish_reason,
        "seed": question.sampling.seed,
        "timings": {
            "load_ns": measured.load_ns,
            "first_token_ns": arrivals_ns[0],
            "last_token_ns": arrivals_ns[-1],
            **{
                f"{name}_tokens_per_s": phase.tokens_per_s
                if (phase := measured.phases.get(name))
                else None
                for name in ("prefill", "decode")
            },
        },
        "stages": [
            stage.model_dump(include={"worker", "device", "layers"}) for stage in program.stages
        ],
    }


def _encode(model: Model, question: _Question) -> list[int]:
    tokenizer, context = model.tokenizer, question.context or model.context_length
    messages = [{"role": "user", "content": question.prompt}]
    text = question.prompt if question.raw else tokenizer.render_chat(messages)
    if tokenizer.is_far_over(text, context):
        raise _too_long(f"over {context:,}", context)
    return tokenizer.encode(text, add_special=question.raw)


def _too_long(tokens: str, context: int) -> LaharError:
    return LaharError(
        f"the prompt has {tokens} tokens, which leaves no room in a context of {context:,}; "
        "shorten it, or raise --context"
    )


def _context(model: Model, question: _Question, prompt_tokens: int) -> int:
    context = question.context or min(model.context_length, prompt_tokens + question.max_tokens)
    if not prompt_tokens:
        raise LaharError("the prompt is empty")
    if prompt_tokens >= context:
        raise _too_long(f"{prompt_tokens:,}", context)
    return context
