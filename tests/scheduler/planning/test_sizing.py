from dataclasses import replace

import pytest

from lahar import LaharError, Model
from lahar.protocol.steps import PAGE_TOKENS
from lahar.scheduler.planning import sizing
from lahar.scheduler.planning.memory import Demand, Footprint
from lahar.scheduler.planning.planner import Wishes, plan
from support.workers import fleet, offer

# Three layers of keys and values, 32 wide, in f16.
PAGE_BYTES = 3 * 2 * 32 * 2 * PAGE_TOKENS
VAST = Demand(context=10**6, sequences=64, step_tokens=None)


@pytest.fixture(scope="module")
def graph(tiny_folder):
    return Model(tiny_folder).graph


def place_to_fit(graph, demand, workers, used_bytes):
    return sizing.place_to_fit(graph, demand, fleet(workers, used_bytes))


def on_host(worker):
    device = worker.device.model_copy(update={"uses_host_memory": True})
    return worker.model_copy(update={"device": device})


def test_the_pool_takes_most_of_a_gpu_and_the_context_shrinks_to_it(graph):
    placement = place_to_fit(graph, VAST, [offer("a", 10**8)], {})
    assert 0.85e8 < placement.limits.kv_pages * PAGE_BYTES < placement.stages[0].memory_bytes < 1e8
    assert placement.limits.context == placement.limits.kv_pages * PAGE_TOKENS


def test_it_leaves_most_of_the_hosts_memory_unless_a_cap_is_set(graph):
    def pool_bytes(worker):
        return place_to_fit(graph, VAST, [on_host(worker)], {}).limits.kv_pages * PAGE_BYTES

    assert 0.2e8 < pool_bytes(offer("a", 10**8)) < 0.25e8
    assert 0.85e8 < pool_bytes(offer("a", 10**9, max_memory=10**8)) < 1e8


def test_it_is_no_larger_than_the_sequences_need_or_a_binding_holds(graph):
    workers = [offer("a", 10**12)]
    assert place_to_fit(graph, Demand(512, 4, None), workers, {}).limits.kv_pages == 32
    assert place_to_fit(graph, VAST, workers, {}).limits.kv_pages == 2**27 // (PAGE_BYTES // 6)


def test_more_workers_give_a_larger_pool(graph):
    pools = [
        place_to_fit(graph, VAST, [offer(name, 10**8) for name in names], {}).limits.kv_pages
        for names in ("a", "abc")
    ]
    assert pools[1] > 2.9 * pools[0]


@pytest.mark.parametrize(("free_bytes", "kv_pages"), [(10**5, None), (10**8, 10**5)])
def test_weights_or_a_chosen_pool_that_do_not_fit_are_refused(graph, free_bytes, kv_pages):
    with pytest.raises(LaharError, match="does not fit in memory"):
        place_to_fit(graph, Demand(512, 4, None, kv_pages), [offer("a", free_bytes)], {})


@pytest.mark.parametrize("sequences", [1, 4, 200])
def test_as_many_sequences_run_at_once_as_were_asked_for(graph, sequences):
    placement = place_to_fit(graph, Demand(512, sequences, None), [offer("a")], {})
    assert placement.limits.sequences == sequences


def long_steps(graph, demand, *workers):
    placement = plan(graph, demand, fleet(workers), Wishes("spread"))
    stage, limits = placement.stages[0], placement.limits
    assert stage.memory_bytes == Footprint(graph, limits, on_host=False).add(stage.nodes)
    return limits.long_step_tokens


def test_one_gpu_with_memory_to_spare_takes_long_steps(graph):
    demand, gpu = Demand(4096, 1, None), offer("a")
    assert long_steps(graph, demand, gpu) == 2048
    assert long_steps(graph, replace(demand, context=1000), gpu) == 1000
    assert long_steps(graph, replace(demand, context=500), gpu) is None
    assert long_steps(graph, replace(demand, step_tokens=512), gpu) is None
    assert long_steps(graph, replace(demand, step_tokens=512, is_step_inherited=True), gpu) == 2048
    assert long_steps(graph, replace(demand, takes_turns=True), gpu) is None
    assert long_steps(graph, demand, on_host(gpu)) is None
    assert long_steps(graph, demand, gpu, offer("b")) is None


def test_long_steps_leave_as_much_memory_as_they_take(graph):
    demand = Demand(4096, 1, None)
    short, long = (
        plan(graph, replace(demand, step_tokens=tokens), fleet([offer("a")]), Wishes())
        .stages[0]
        .memory_bytes
        for tokens in (512, 2048)
    )
    assert long_steps(graph, demand, offer("a", 2 * long - short)) == 2048
    assert long_steps(graph, demand, offer("a", 2 * long - short - 1)) is None
