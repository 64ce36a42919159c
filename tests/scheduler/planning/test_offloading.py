"""Plans with weights in the host's memory, for a model of a published size."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lahar import Graph, LaharError
from lahar.protocol.graph.tensor_types import device_row_bytes
from lahar.scheduler.planning.chains import predict
from lahar.scheduler.planning.fleet import Fleet
from lahar.scheduler.planning.hypothetical import Hypothetical, with_hypothetical
from lahar.scheduler.planning.memory import Demand, Footprint
from lahar.scheduler.planning.offloading import hit_rate
from lahar.scheduler.planning.planner import Wishes, plan

GB = 10**9
SERVED = Demand.served(65_536, 8, None, is_fixed=False)


def model(experts, ffn, width=2048, layers=24):
    graph = Graph("model")

    def weight(*shape):
        return graph.stored_weight(f"w{len(graph.buffers)}", shape, "q4_k", "0" * 64)

    x = graph.apply("embed", graph.input("tokens", ("tokens",), "i32"), weight(150_000, width))
    for layer in range(layers):

        def op(name, *operands, layer=layer, **params):
            return graph.apply(name, *operands, layer=layer, **params)

        k, v = (
            op(
                "kv_cache_write",
                op("matmul", x, weight(256, width)),
                graph.state(f"{n}{layer}", 256),
            )
            for n in "kv"
        )
        x = op("matmul", op("flash_attn", x, k, v, head_dim=128), weight(width, width))
        if experts:
            routes = op("softmax_topk", op("matmul", x, weight(experts, width)), count=8)
            x = op("moe_gate", x, routes, weight(experts, ffn, width), weight(experts, ffn, width))
            x = op("moe_gather", x, routes, weight(experts, width, ffn))
        else:
            x = op("matmul", op("matmul", x, weight(ffn, width)), weight(width, ffn))
    logits = graph.apply("matmul", graph.apply("select_rows", x), weight(150_000, width))
    graph.output(graph.apply("sample", logits))
    return graph


MIXTURE, DENSE = model(256, 768), model(0, 16_384, width=8192, layers=40)


def pcs(*changes):
    usual = {"memory": 8 * GB, "host_memory": 32 * GB, "bandwidth_gbps": 400, "bus_gbps": 25}
    wished = [Hypothetical(name=f"pc{n}", **usual | own) for n, own in enumerate(changes)]
    return with_hypothetical(Fleet([], {}), wished)


def test_the_assumed_hit_rate_fits_a_trained_router():
    """llama.cpp's report 27861: caches of 64 and 128, for 10 routes among 512 experts."""
    found = hit_rate(np.array([64, 128, 512]) / 512, np.array(10 / 512))
    assert found == pytest.approx([0.67, 0.81, 1], abs=0.005)


def test_a_mixture_of_16_gb_runs_on_8_with_room_for_an_agent():
    placement = plan(MIXTURE, SERVED, pcs({}), Wishes())
    (stage,) = placement.stages
    assert 7.9 * GB < stage.memory_bytes <= 8 * GB
    assert (placement.limits.context, placement.limits.step_tokens) == (32_768, 4096)
    assert len(stage.offloading.offload.weights) == 1
    assert 0.2 < stage.described().offloaded.cached_share < 0.5
    assert placement.choice == "it does not fit on the devices alone"


def test_a_dense_model_that_is_a_little_too_large_pays_for_the_bus():
    fleets = pcs({"memory": 16 * GB}), pcs({"memory": 8 * GB})
    resident, offloaded = (plan(DENSE, Demand(512, 1, None), each, Wishes()) for each in fleets)
    assert not resident.offloads
    names = offloaded.stages[0].offloading.offload.weights
    copied = sum(DENSE.buffers[name].nbytes({}) for name in names[1:])
    slow, fast = predict(DENSE, offloaded, fleets[1]), predict(DENSE, resident, fleets[0])
    assert 0 < copied < 2 * GB
    assert 1 / slow - 1 / fast == pytest.approx(copied / 25e9, rel=0.05)


@pytest.mark.parametrize(
    ("latency_ms", "workers", "choice"),
    [(0.1, 2, "is left unused"), (30, 1, "is faster than the other workers")],
)
def test_host_memory_is_weighed_against_another_machine(latency_ms, workers, choice):
    other = {"memory": 16 * GB, "host_memory": 0, "link_latency_ms": latency_ms}
    fleet = pcs({"link_latency_ms": 0.1}, other)
    placement = plan(MIXTURE, SERVED, fleet, Wishes())
    assert (len(placement.stages), placement.offloads) == (workers, workers == 1)
    assert choice in (placement.choice or "is left unused")


@pytest.mark.parametrize(("max_host_memory", "hint"), [(0, "pc0 8 GB. Add"), (GB, "1 GB of host")])
def test_max_host_memory_bounds_it(max_host_memory, hint):
    (worker,) = (fleet := pcs({})).workers
    capped = worker.model_copy(update={"max_host_memory": max_host_memory})
    with pytest.raises(LaharError, match=f"does not fit in memory.*{hint}"):
        plan(MIXTURE, SERVED, replace(fleet, workers=[capped]), Wishes())


def test_workers_on_one_machine_share_its_memory():
    fleet = pcs({}, {})
    device = fleet.workers[0].device
    workers = [each.model_copy(update={"device": device}) for each in fleet.workers]
    assert Fleet(workers, {}, used_host_bytes={"pc0": 2 * GB}).host_rooms() == [15 * GB] * 2


@settings(max_examples=25)
@given(st.sampled_from([MIXTURE, DENSE]), st.integers(15, 170), st.integers(1, 200))
def test_a_plan_keeps_within_both_memories(graph, tenths, host_tenths):
    room, host_room = tenths * GB // 10, host_tenths * GB // 10
    try:
        placement = plan(
            graph, Demand(512, 1, None), pcs({"memory": room, "host_memory": host_room}), Wishes()
        )
    except LaharError:
        # The mixture takes 17.6 GB. Its smallest cache, and a layer in each memory, come on top.
        assert room + host_room < 20 * GB or room < 2.5 * GB
        return
    (stage,) = placement.stages
    on_device = Footprint(graph, placement.limits, on_host=False).add(graph.nodes)
    offload, on_host = stage.offloading and stage.offloading.offload, 0
    for weight in map(graph.buffers.get, offload.names if offload else ()):
        on_host += (size := weight.rows({}) * device_row_bytes(weight.type, weight.width))
        on_device -= size - size * offload.slots.get(weight.name, 0) // weight.shape[0]
        assert offload.slots.get(weight.name, 8) >= 8
    assert on_device <= stage.memory_bytes <= room
    assert on_host <= host_room
