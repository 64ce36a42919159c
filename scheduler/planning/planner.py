"""Decides where a graph runs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from lahar.protocol.errors import LaharError
from lahar.protocol.graph import Graph, OpType
from lahar.scheduler.planning.batches import node_batches, units_of
from lahar.scheduler.planning.branches import place_branches
from lahar.scheduler.planning.chains import Pins, place_chain, predict
from lahar.scheduler.planning.fleet import Fleet, NoLink
from lahar.scheduler.planning.memory import Demand, limits_for
from lahar.scheduler.planning.placement import Placement, spread, too_big
from lahar.scheduler.planning.sizing import (
    RESERVED_TOKENS,
    place_to_fit,
    place_with_reserve,
    with_long_steps,
)
from lahar.scheduler.reports.units import figure

Objective: TypeAlias = Literal["latency", "throughput", "spread"]

# The search keeps a table of this size squared for each worker.
_MAX_UNITS = 512
# A prompt's step fetches nearly every offloaded weight, so larger steps share that cost.
_OFFLOADED_STEP_TOKENS = (2048, 4096)
_AGENT_CONTEXT = 32_768
# Factors of predicted speed. The hit rate is assumed, so the host's memory must win by a margin.
_CLEARLY_FASTER, _WORTH_A_CONTEXT, _WORTH_MORE_ROOM = 1.1, 0.5, 0.75


@dataclass(frozen=True)
class Wishes:
    """How a model is placed. Any other graph is spread."""

    objective: Objective = "latency"
    pins: Pins = field(default_factory=dict)


def is_model(graph: Graph) -> bool:
    ops = {node.op for node in graph.nodes}
    return {OpType.EMBED, OpType.SAMPLE} <= ops and any(
        n.layer_index is not None for n in graph.nodes
    )


def plan(graph: Graph, demand: Demand, fleet: Fleet, wishes: Wishes) -> Placement:
    """`graph` must be valid. Raises `LaharError` with the reason if it cannot be placed."""
    graph, unused = graph.at_assumed_sizes(), _ineligible(graph, fleet)
    fleet = fleet.without(unused)
    try:
        placement = _on_devices(graph, demand, fleet, wishes)
    except LaharError:
        if not (offloaded := _offloaded(graph, demand, fleet, wishes)):
            raise
        placement = replace(offloaded, choice="it does not fit on the devices alone")
    else:
        if wishes.objective != "spread" and is_model(graph):
            placement = _weighed_against_host(graph, demand, fleet, wishes, placement)
    if is_model(graph):
        placement = with_long_steps(graph, demand, fleet, placement)
    return replace(placement, unused={**unused, **placement.unused})


def _on_devices(graph: Graph, demand: Demand, fleet: Fleet, wishes: Wishes) -> Placement:
    placement = None
    if _pins_for(graph, wishes) or (is_model(graph) and wishes.objective != "spread"):
        placement = _for_speed(graph, demand, fleet, wishes)
    return placement or _over_all(graph, demand, fleet)


def _pins_for(graph: Graph, wishes: Wishes) -> Pins:
    """They may be meant for a model, so any other graph takes them only if it has those layers."""
    layers = {node.layer_index for node in graph.nodes}
    has_layers = all(layers >= set(span) for span in wishes.pins.values())
    return wishes.pins if has_layers or is_model(graph) else {}


def _weighed_against_host(
    graph: Graph, demand: Demand, fleet: Fleet, wishes: Wishes, resident: Placement
) -> Placement:
    """The host's memory may beat a far or slow worker, or make room for a context of some use."""
    wished = min(demand.context, max(RESERVED_TOKENS, demand.wished_context))
    is_short = resident.limits.context < wished and not demand.kv_pages
    has_rivals = len(fleet.workers) > 1 and any(fleet.host_rooms())
    rival = (is_short or has_rivals) and _offloaded(graph, demand, fleet, wishes)
    if not (rival and rival.offloads):
        return resident
    streams = demand.sequences if wishes.objective == "throughput" else None
    with_host, without = (predict(graph, each, fleet, streams) for each in (rival, resident))
    rates = f"{figure(with_host)} tokens a second with it, and {figure(without)} without"
    if with_host > _CLEARLY_FASTER * without:
        return replace(rival, choice=f"the host's memory is faster than the other workers: {rates}")
    if is_short and rival.limits.context >= wished and with_host > _WORTH_A_CONTEXT * without:
        context = f"{resident.limits.context:,}"
        return replace(rival, choice=f"the devices alone hold a context of only {context}: {rates}")
    return replace(resident, choice=f"the host's memory is left unused: {rates}")


def _offloaded(graph: Graph, demand: Demand, fleet: Fleet, wishes: Wishes) -> Placement | None:
    """The fastest with weights in the host's memory. It trades a little speed for more room."""
    units = units_of(graph, node_batches(graph), 1)
    if not any(fleet.host_rooms()) or len(units) > _MAX_UNITS:
        return None
    streams = demand.sequences if wishes.objective == "throughput" else None
    max_buffer_bytes = min(worker.device.max_buffer_bytes for worker in fleet.workers)
    pins = _pins_for(graph, wishes)

    def chain(sized: Demand) -> Placement | None:
        limits = limits_for(graph, sized, max_buffer_bytes)
        return place_chain(graph, units, limits, fleet, streams, pins, may_offload=True)

    def place(wished: Demand) -> Placement | None:
        return (
            place_with_reserve(graph, wished, fleet, chain) if wished.is_served else chain(wished)
        )

    if not (best := place(demand)) or not best.offloads:
        return best
    least = _WORTH_MORE_ROOM * predict(graph, best, fleet, streams)
    longer = min(demand.context, max(_AGENT_CONTEXT, demand.wished_context))
    long_step, longer_step = ({"usual_step_tokens": count} for count in _OFFLOADED_STEP_TOKENS)
    for wish in (long_step, {"wished_context": longer}, longer_step):
        found = place(roomier := replace(demand, **dict[str, Any](wish)))
        is_roomier = found and found.limits.context >= best.limits.context
        if found and is_roomier and predict(graph, found, fleet, streams) >= least:
            best, demand = found, roomier
    return best


def _ineligible(graph: Graph, fleet: Fleet) -> dict[str, str]:
    if not fleet.workers:
        raise LaharError("no worker is left; start one with `lahar worker`")
    if all(node.op is not OpType.CUSTOM for node in graph.nodes):
        return {}
    if not any(worker.runs_custom for worker in fleet.workers):
        raise LaharError(
            f"{graph.name} has a custom node, which only a Vulkan worker that allows them runs; "
            "set allow_custom_kernels, or --allow-custom-kernels"
        )
    return {w.name: "it does not run custom nodes" for w in fleet.workers if not w.runs_custom}


def _for_speed(graph: Graph, demand: Demand, fleet: Fleet, wishes: Wishes) -> Placement | None:
    if len(units := units_of(graph, node_batches(graph), 1)) > _MAX_UNITS:
        return None
    streams = demand.sequences if wishes.objective == "throughput" else None
    max_buffer_bytes = min(worker.device.max_buffer_bytes for worker in fleet.workers)

    def place(sized: Demand) -> Placement | None:
        limits = limits_for(graph, sized, max_buffer_bytes)
        return place_chain(graph, units, limits, fleet, streams, wishes.pins)

    placement = (
        place_with_reserve(graph, demand, fleet, place) if demand.is_served else place(demand)
    )
    if not placement and any(worker.name in wishes.pins for worker in fleet.workers):
        trouble = too_big(graph, limits_for(graph, demand, max_buffer_bytes), fleet).facts
        missing = (error for w in fleet.workers for error in fleet.missing_links(w.name))
        raise LaharError(
            "no plan keeps to the pins. A worker takes one run of layers, so each gap between "
            f"pins needs a worker of its own, and enough memory: {next(missing, trouble)}"
        )
    return placement


def _over_all(graph: Graph, demand: Demand, fleet: Fleet) -> Placement:
    """Where a link is missing, the end with more missing links is left out."""
    place: Callable[[Graph, Demand, Fleet], Placement] = (
        place_to_fit if demand.is_served else spread
    )
    cut_off: dict[str, str] = {}
    while True:
        rest = fleet.without(cut_off)
        try:
            placement = place_branches(graph, demand, rest) or place(graph, demand, rest)
        except NoLink as error:
            worst = max(reversed(error.ends), key=lambda name: len(fleet.missing_links(name)))
            cut_off[worst] = str(error)
        except LaharError as error:
            if not cut_off:
                raise
            raise LaharError(
                f"{'; '.join(cut_off.values())}. Open that port, or set the worker's listen and "
                f"advertise. With the other workers, {error}"
            ) from None
        else:
            used = {stage.worker.name for stage in placement.stages}
            idle = (worker.name for worker in rest.workers if worker.name not in used)
            reason = "it has too little memory, or the graph has too few parts"
            return replace(placement, unused=cut_off | dict.fromkeys(idle, reason))
