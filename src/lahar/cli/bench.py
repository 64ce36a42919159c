"""`lahar bench`. Every time is taken at the client, through the scheduler and ZeroMQ."""

import json
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any

import trio
from typer import Option

from lahar.cli import options
from lahar.cli.session import Room, Where, open_session
from lahar.models import Model
from lahar.protocol.client.asynchronous import AsyncProgram
from lahar.protocol.errors import LaharError
from lahar.protocol.graph.text import printable
from lahar.protocol.steps import Sampling
from lahar.scheduler.reports.timings import Timings
from lahar.scheduler.reports.units import counted, figure

# Streams that start early decode a token in each step of the others' prefill.
_FEWEST_PREFILLED_A_STEP = 128


@dataclass(frozen=True)
class Workload:
    prompt: int
    tokens: int
    depth: int
    streams: int
    repeat: int
    sampling: Sampling
    speculates: bool = False

    @property
    def context(self) -> int:
        lead = (self.streams - 1) * self.depth // _FEWEST_PREFILLED_A_STEP + 8 * (self.streams > 1)
        return max(self.prompt, max(self.depth, 1) + self.tokens + lead) + 1


class Bench:
    def __init__(
        self, program: AsyncProgram, vocabulary_size: int, work: Workload, is_shared: bool
    ) -> None:
        self._program = program
        self._ids = range(vocabulary_size)
        self._work = work
        # A served model would find the prompts of an earlier benchmark in its prefix cache.
        self._random = random.Random(None if is_shared else 0)

    async def run(self) -> dict[str, list[float]]:
        """Tokens a second in each run. A first run of each phase, not counted, warms up."""
        work = self._work
        return {
            "prefill": await self._repeated(self._prefill) if work.prompt else [],
            "decode": await self._repeated(self._decode) if work.tokens else [],
        }

    async def _repeated(self, measure: Callable[[], Awaitable[float]]) -> list[float]:
        return [await measure() for _ in range(1 + self._work.repeat)][1:]

    def _prompts(self, length: int) -> list[list[int]]:
        return [self._random.choices(self._ids, k=length) for _ in range(self._work.streams)]

    async def _prefill(self) -> float:
        """From sending the prompts until each has its first token."""
        prompts = self._prompts(self._work.prompt)
        started = time.perf_counter()
        for generation in [self._program.generate(prompt, max_tokens=1) for prompt in prompts]:
            await anext(generation)
        return sum(map(len, prompts)) / (time.perf_counter() - started)

    async def _decode(self) -> float:
        """From the moment that every stream has a token, until the last has `tokens` more."""
        work = self._work
        generations = [
            self._program.generate(prompt, sampling=work.sampling, speculate=work.speculates)
            for prompt in self._prompts(max(work.depth, 1))
        ]
        # Streams start in order.
        await anext(generations[-1])
        started = time.perf_counter()
        before = sum(generation.received for generation in generations)
        for _ in range(work.tokens):
            await anext(generations[-1])
        elapsed = time.perf_counter() - started
        decoded = sum(generation.received for generation in generations) - before
        for generation in generations:
            generation.close()
        return decoded / elapsed


def bench(
    source: options.ModelSource,
    prompt: Annotated[
        int, Option("-p", "--prompt", metavar="N", min=0, help="Tokens to prefill; 0 skips that.")
    ] = 512,
    tokens: Annotated[
        int, Option("-n", "--tokens", metavar="N", min=0, help="Tokens to decode; 0 skips that.")
    ] = 128,
    depth: Annotated[
        int, Option(metavar="N", min=0, help="Decode after a prompt of N tokens.")
    ] = 0,
    streams: Annotated[int, Option(metavar="N", min=1, max=1024, help="Sequences at once.")] = 1,
    repeat: Annotated[int, Option(metavar="N", min=1, help="Runs to take the median of.")] = 5,
    temperature: options.Temperature = 0.0,
    top_p: options.TopP = 1.0,
    speculation: options.Speculation = False,
    timing: Annotated[bool, Option(help="Collect timing events, as `run` does.")] = True,
    context: options.Context = None,
    kv_cache: options.KvCache = None,
    workers: options.Workers = None,
    connect: options.Connect = None,
    key_file: options.KeyFile = None,
    device: options.Device = None,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Measure prefill and decode, in tokens a second, summed over the streams."""
    sampling = options.sampling_from(temperature=temperature, top_p=top_p)
    work = Workload(prompt, tokens, depth, streams, repeat, sampling, bool(speculation))
    if context and context < work.context:
        raise LaharError(f"this benchmark needs a context of {work.context:,}; raise --context")
    if out and not timing:
        raise LaharError("--out needs the timing events; leave out --no-timing")
    where, model = (
        Where(connect, workers, device, key_file),
        Model(source, kv_cache=kv_cache or "f16", drafts=bool(speculation)),
    )
    timings = Timings(out) if timing else None
    result = trio.run(_measure, model, kv_cache, work, context or work.context, where, timings)
    if as_json:
        print(json.dumps(result))
        return
    devices = ", ".join(dict.fromkeys(stage["device"] for stage in result["stages"]))
    on = f"{counted(len(result['stages']), 'worker')} ({devices})"
    print(printable(f"{model.name} on {on}, {counted(streams, 'stream')}"))
    for phase, size in (("prefill", prompt), ("decode", tokens)):
        if rates := result[f"{phase}_runs"]:
            median, spread = (
                figure(statistics.median(rates)),
                f"{figure(min(rates))} to {figure(max(rates))}",
            )
            print(f"{phase:<7} {size:>6,}  {median:>8} tokens/s  ({spread})", flush=True)
    if timings:
        timings.print_summary()


async def _measure(
    model: Model,
    kv_cache: str | None,
    work: Workload,
    context: int,
    where: Where,
    timings: Timings | None,
) -> dict[str, Any]:
    async with open_session(where, **({} if timings else {"sample_every": 0})) as session:
        room = Room(context, work.streams, least_context=context)
        async with session.generating(model, kv_cache, room, timings) as program:
            if work.streams > program.sequences:
                raise LaharError(
                    f"these workers run at most {counted(program.sequences, 'stream')} of "
                    "this model at once; lower --streams"
                )
            rates = await Bench(program, model.vocabulary_size, work, bool(where.connect)).run()
    return {
        "model": model.name,
        **{
            f"{phase}_tokens_per_s": statistics.median(runs) if runs else None
            for phase, runs in rates.items()
        },
        **{f"{phase}_runs": runs for phase, runs in rates.items()},
        "prompt": work.prompt,
        "tokens": work.tokens,
        "depth": work.depth,
        "streams": work.streams,
        "stages": [
            stage.model_dump(include={"worker", "device", "layers"}) for stage in program.stages
        ],
    }
