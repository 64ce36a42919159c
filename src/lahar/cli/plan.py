"""`lahar plan`."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import trio
from typer import Option

from lahar.cli import options, services
from lahar.cli.configs import ClusterConfig, read_config
from lahar.cli.tables import layer_span, print_table
from lahar.local import start_cluster
from lahar.models.outline import outline, with_drafter
from lahar.models.sources import open_headers
from lahar.protocol.client.asynchronous import connect_service
from lahar.protocol.errors import LaharError
from lahar.protocol.graph import BufferKind, Graph
from lahar.protocol.graph.text import printable
from lahar.protocol.messages import Survey
from lahar.protocol.steps import PAGE_TOKENS
from lahar.scheduler.config import SchedulerConfig
from lahar.scheduler.planning.chains import predict
from lahar.scheduler.planning.fleet import Fleet
from lahar.scheduler.planning.hypothetical import with_hypothetical
from lahar.scheduler.planning.memory import Demand, Footprint
from lahar.scheduler.planning.placement import Placement
from lahar.scheduler.planning.planner import plan as make_plan
from lahar.scheduler.planning.stages import StagePlan
from lahar.scheduler.reports.units import counted, duration, figure, size
from lahar.scheduler.reports.words import offloading
from lahar.scheduler.serving.programs import link_status
from lahar.worker.config import WorkerConfig


def plan(
    source: options.ModelSource,
    connect: options.Connect = None,
    key_file: options.KeyFile = None,
    config: Annotated[
        Path | None,
        Option(metavar="F", help="A cluster's TOML file, which may list hypothetical workers."),
    ] = None,
    workers: services.Workers = None,
    device: options.Device = None,
    placement: options.Placement = None,
    context: services.Context = None,
    kv_cache: options.KvCache = None,
    as_json: options.Json = False,
) -> None:
    """Show where `lahar serve` would put a model, and how fast it would run.

    It downloads no weights. A GGUF file's header or a config.json is enough.
    """
    flags = {"placement": placement, "context": context, "kv_cache": kv_cache}
    cluster = read_config(ClusterConfig, config)
    name, headers = open_headers(source)
    if connect:
        if workers is not None or device:
            raise LaharError(
                "--connect uses that scheduler's workers; leave out --workers and --device"
            )
        survey = trio.run(
            _survey_of, connect, options.key_in(key_file or cluster.scheduler.key_file)
        )
        given = json.loads(survey.settings) | cluster.scheduler.model_dump(exclude_unset=True)
        given |= {name: value for name, value in flags.items() if value is not None}
        settings = read_config(SchedulerConfig, None, **given)
    else:
        members, settings = services.read_cluster(config, workers, device, **flags)
        survey = trio.run(_survey_of_own, members)
    headers = with_drafter(headers) if settings.speculation else headers
    graph, context = outline(name, headers, settings.kv_cache), headers.config.context_length
    links = {(a, b): link for a, b, link in survey.links}
    real = Fleet(survey.workers, links, survey.used_bytes, survey.used_host_bytes)
    fleet = with_hypothetical(real, cluster.hypothetical)
    if absent := settings.pins.keys() - {worker.name for worker in fleet.workers}:
        print(printable(f"The pinned worker {min(absent)!r} is absent."), file=sys.stderr)
    found = {"model": name} | _described(graph, context, settings, fleet)
    if cluster.hypothetical:
        found["without_hypothetical"] = None
        with suppress(LaharError):
            found["without_hypothetical"] = _described(graph, context, settings, real)["predicted"]
    if as_json:
        print(json.dumps(found))
    else:
        _print(found)


async def _survey_of(address: str, key: str | None = None) -> Survey:
    async with connect_service(address, key=key) as client:
        return await client.survey()


async def _survey_of_own(workers: Sequence[WorkerConfig]) -> Survey:
    private = [each.model_copy(update={"listen": None, "advertise": None}) for each in workers]
    async with start_cluster(private, SchedulerConfig(), is_private=True) as scheduler:
        return await _survey_of(scheduler.address)


def _described(
    graph: Graph, context: int, settings: SchedulerConfig, fleet: Fleet
) -> dict[str, Any]:
    if not fleet.workers:
        raise LaharError("there is no worker to plan for; start one, or add a [[hypothetical]] one")
    fixed = settings.context
    demand = Demand.served(fixed or context, settings.sequences, settings.kv_tokens, bool(fixed))
    placement = make_plan(graph, demand, fleet, settings.wishes)
    stages, streams = placement.stages, placement.limits.sequences
    names = [stage.worker.name for stage in stages]
    hops = zip(names, [*names[1:], names[0]], strict=True) if len(names) > 1 else ()
    rooms = dict(zip((worker.name for worker in fleet.workers), fleet.rooms(), strict=True))
    return {
        "placement": settings.placement,
        "context": placement.limits.context,
        "kv_tokens": placement.limits.kv_pages * PAGE_TOKENS,
        "window_tokens": max(placement.limits.window_pages.values(), default=0) * PAGE_TOKENS,
        "recurrent_slots": placement.limits.recurrent_slots,
        "stages": [
            _stage(graph, placement, s) | {"free_bytes": rooms[s.worker.name]} for s in stages
        ],
        "links": [link_status(ends, fleet.links[ends]).model_dump() for ends in hops],
        "unused": dict(placement.unused),
        "offloading": [*offloading(stage.described() for stage in stages)],
        "choice": placement.choice,
        "predicted": {
            "decode_tokens_per_s": predict(graph, placement, fleet),
            "streams": streams,
            "batched_tokens_per_s": predict(graph, placement, fleet, streams),
        },
    }


def _stage(graph: Graph, placement: Placement, stage: StagePlan) -> dict[str, Any]:
    footprint = Footprint(graph, placement.limits, stage.worker.device.is_host)
    total_bytes = footprint.add(stage.nodes)
    resident = [(graph.buffers[name], nbytes) for name, nbytes in footprint.resident.items()]
    state_bytes = sum(n for buffer, n in resident if buffer.kind is BufferKind.STATE)
    recurrent_bytes = sum(n for buffer, n in resident if buffer.is_recurrent)
    own = stage.offloading
    copy_bytes = int(own.amounts.copies) if own else 0
    moved_bytes = own.freed_bytes + copy_bytes if own else 0
    return {
        "worker": stage.worker.name,
        "device": stage.worker.device.name,
        "layers": stage.layers,
        "weight_bytes": total_bytes - state_bytes - footprint.scratch_bytes - moved_bytes,
        "kv_bytes": state_bytes - recurrent_bytes,
        "recurrent_bytes": recurrent_bytes,
        "scratch_bytes": footprint.scratch_bytes + copy_bytes,
        "offloaded": own.described().model_dump() if own else None,
    }


def _print(found: dict[str, Any]) -> None:
    for note in found["offloading"]:
        print(printable(note))
    print(printable(f"{found['model']}, placement {found['placement']}: {_room(found)}") + "\n")
    sizes = {
        "weight_bytes": "Weights",
        "kv_bytes": "KV cache",
        **({"recurrent_bytes": "Recurrent"} if found["recurrent_slots"] else {}),
        "scratch_bytes": "Scratch",
        "free_bytes": "Free",
    }
    print_table(
        ("Worker", "Device", "Layers", *sizes.values()),
        (
            (s["worker"], s["device"], layer_span(s["layers"]), *(size(s[key]) for key in sizes))
            for s in found["stages"]
        ),
    )
    print()
    for link in filter(lambda link: not link["problem"], found["links"]):
        speed = f"{duration(link['latency_ns'])}, {size(link['bytes_per_s'])}/s"
        print(printable(f"Link from {link['source']} to {link['target']}: {speed}"))
    for name, reason in found["unused"].items():
        print(printable(f"Left out {name}: {reason}"))
    if found["choice"]:
        print(f"Host memory: {found['choice']}")
    print(f"Predicted: {_speeds(found['predicted'])}")
    if "without_hypothetical" in found:
        before = found["without_hypothetical"]
        print(
            f"Without the hypothetical workers: {_speeds(before) if before else 'it does not run'}"
        )


def _room(found: dict[str, Any]) -> str:
    parts = [f"a context of {found['context']:,} tokens", f"a KV pool of {found['kv_tokens']:,}"]
    if found["window_tokens"]:
        parts.append(f"a sliding-window pool of {found['window_tokens']:,}")
    if found["recurrent_slots"]:
        parts.append(counted(found["recurrent_slots"], "recurrent slot"))
    return f"{', '.join(parts[:-1])}, and {parts[-1]}"


def _speeds(predicted: dict[str, Any]) -> str:
    one, many = (figure(predicted[f"{kind}_tokens_per_s"]) for kind in ("decode", "batched"))
    streams = counted(predicted["streams"], "stream")
    return f"{one} tokens a second for one stream, and {many} over {streams}"
