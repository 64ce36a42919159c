import pytest
from hypothesis import given
from hypothesis import strategies as st

from lahar import Graph, LaharError, Model
from lahar.protocol.measures import Speeds
from lahar.protocol.steps import PAGE_TOKENS
from lahar.scheduler.planning.batches import node_batches, units_of
from lahar.scheduler.planning.chains import predict
from lahar.scheduler.planning.hypothetical import Hypothetical, with_hypothetical
from lahar.scheduler.planning.memory import Demand, Footprint, limits_for, span_bytes
from lahar.scheduler.planning.planner import Wishes, plan
from lahar.scheduler.planning.sizing import RESERVED_TOKENS
from support.models import tiny_checkpoint
from support.workers import fleet, offer

DEMAND = Demand(context=64, sequences=32, step_tokens=32, kv_pages=1)
LAYERS = 12


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return Model(tiny_checkpoint(folder, num_hidden_layers=LAYERS, tie_word_embeddings=True)).graph


def gpu(name, gbps, free_bytes=2**30, **options):
    speeds = Speeds(
        node_ns=0, quantised_gbps=gbps, plain_gbps=gbps, tflops=gbps / 500, handover_ns=0
    )
    return offer(name, free_bytes, speeds=speeds, **options)


def layers(placement):
    return {stage.worker.name: stage.layers for stage in placement.stages}


def whole_bytes(graph, demand=DEMAND):
    return Footprint(graph, limits_for(graph, demand, 2**27), False).add(graph.nodes)


def test_a_worker_that_would_slow_things_stays_unused_and_the_plan_says_why(llama):
    workers = fleet([gpu("slow", 0.1), gpu("fast", 1), gpu("tiny", 9, max_memory=1000)])
    placement = plan(llama, DEMAND, workers, Wishes())
    assert layers(placement) == {"fast": (0, LAYERS - 1)}
    rate = f"{predict(llama, placement, workers):.0f}"
    assert placement.unused["slow"].startswith("the best plan with it gives ")
    assert placement.unused["slow"].endswith(f"tokens a second, against {rate}")
    assert placement.unused["tiny"] == "its 1 kB of free memory holds no layer"


def test_one_streams_time_is_its_weights_over_the_bandwidth(llama):
    workers = fleet([gpu("a", 2)])
    weight_bytes = sum(b.nbytes({}) for b in llama.buffers.values() if b.kind == "weight")
    kv_bytes = LAYERS * 2 * 32 * 2 * 128
    rate = predict(llama, plan(llama, DEMAND, workers, Wishes()), workers)
    assert rate == pytest.approx(2e9 / (weight_bytes + kv_bytes), rel=0.03)


def test_the_slow_worker_gets_only_what_the_fast_one_cannot_hold(llama):
    room = whole_bytes(llama) * 3 // 4
    placement = plan(llama, DEMAND, fleet([gpu("slow", 0.1), gpu("fast", 1, room)]), Wishes())
    (fast,) = (stage for stage in placement.stages if stage.worker.name == "fast")
    assert room - whole_bytes(llama) / LAYERS < fast.memory_bytes <= room


def test_a_far_worker_loses_to_a_slower_one_nearby(llama):
    room = whole_bytes(llama) * 3 // 4
    workers = fleet([gpu("a", 1, room), gpu("near", 0.5, room)], latency_ns=1e4)
    far = Hypothetical(name="far", like="a", link_latency_ms=20)
    assert layers(plan(llama, DEMAND, with_hypothetical(workers, [far]), Wishes())).keys() == {
        "a",
        "near",
    }
    close = Hypothetical(name="close", like="a", link_latency_ms=0.01)
    assert layers(plan(llama, DEMAND, with_hypothetical(workers, [close]), Wishes())).keys() == {
        "a",
        "close",
    }


def test_for_throughput_layers_follow_speed(llama):
    workers = fleet([gpu("a", 0.2), gpu("b", 0.1)], latency_ns=1e3)
    placement = plan(llama, DEMAND, workers, Wishes("throughput"))
    assert {name: last - first + 1 for name, (first, last) in layers(placement).items()} == {
        "a": 8,
        "b": 4,
    }
    alone = plan(llama, DEMAND, workers, Wishes())
    assert predict(llama, placement, workers, 32) > 1.3 * predict(llama, alone, workers, 32)


def test_the_order_goes_round_a_missing_link(llama):
    room = whole_bytes(llama) // 2
    workers = fleet([gpu(name, 1, room) for name in "abc"], missing={("a", "b")})
    assert "".join(layers(plan(llama, DEMAND, workers, Wishes()))) in "acbac"


def test_pins_hold_and_lapse_with_their_worker(llama):
    workers = fleet([gpu("a", 1), gpu("b", 1), gpu("slow", 0.01)])
    wishes = Wishes(pins={"slow": (4, 5)})
    assert sorted(layers(plan(llama, DEMAND, workers, wishes)).values()) == [
        (0, 3),
        (4, 5),
        (6, 11),
    ]
    assert len(plan(llama, DEMAND, workers.without({"slow"}), wishes).stages) == 1
    with pytest.raises(LaharError, match="each gap between pins needs a worker"):
        plan(llama, DEMAND, workers.without({"b"}), wishes)
    with pytest.raises(LaharError, match="layers 4 to 12, but the model's are 0 to 11"):
        plan(llama, DEMAND, workers, Wishes(pins={"a": (4, 12)}))


def test_a_long_context_takes_a_slower_worker_only_when_it_is_asked_for(llama):
    def served(is_fixed):
        demand = Demand.served(4 * RESERVED_TOKENS, 4, None, is_fixed)
        return plan(llama, demand, fleet([gpu("fast", 1, room), gpu("slow", 0.1)]), Wishes())

    room = whole_bytes(llama, Demand(2 * RESERVED_TOKENS, 1, None))
    free, fixed = served(False), served(True)
    assert list(layers(free)) == ["fast"]
    assert 1.7 < free.limits.kv_pages * PAGE_TOKENS / RESERVED_TOKENS < 2
    assert free.stages[0].memory_bytes <= room
    assert (len(fixed.stages), fixed.limits.context) == (2, 4 * RESERVED_TOKENS)


@pytest.mark.parametrize("objective", ["latency", "throughput"])
def test_a_large_cluster_covers_each_layer_once_within_memory(llama, objective):
    room = whole_bytes(llama) // 3
    workers = fleet(
        [gpu(f"w{n}", 0.1 + n / 100, room - 999 * n) for n in range(30)], latency_ns=1e3
    )
    placement = plan(llama, DEMAND, workers, Wishes(objective))
    spans = layers(placement).values()
    assert [n for first, last in spans for n in range(first, last + 1)] == list(range(LAYERS))
    assert all(stage.memory_bytes <= stage.worker.device.free_bytes for stage in placement.stages)
    assert len(spans) + len(placement.unused) == 30
    assert "w29" in layers(placement)


@given(st.integers(0, LAYERS - 1), st.integers(1, LAYERS), st.booleans())
def test_the_table_of_spans_is_each_spans_footprint(llama, first, count, on_host):
    limits = limits_for(llama, DEMAND, 2**27)
    units = [
        [n for batch in unit for n in batch] for unit in units_of(llama, node_batches(llama), 1)
    ]
    last = min(first + count, LAYERS)
    expected = Footprint(llama, limits, on_host).add(n for unit in units[first:last] for n in unit)
    assert span_bytes(llama, limits, on_host, units)[first, last] == expected


def forked(*lengths):
    """A stem, a branch of each length, and their sum."""
    graph = Graph()

    def product(x, name):
        return graph.apply(
            "matmul", x, graph.stored_weight(f"{name}.w", (64, 64), "f32", "0" * 64), name=name
        )

    stem, total = product(graph.input("x", ("tokens", 64)), "stem"), None
    for branch, length in enumerate(lengths):
        x = stem
        for step in range(length):
            x = product(x, f"{branch}.{step}")
        total = x if total is None else graph.apply("add", total, x)
    graph.output(total)
    return graph


@given(st.lists(st.integers(2, 4), min_size=2, max_size=4), st.integers(1, 5))
def test_branches_go_to_different_workers_and_do_not_wait_for_each_other(lengths, count):
    graph = forked(*lengths)
    stages = plan(graph, DEMAND, fleet([offer(f"w{n}") for n in range(count)]), Wishes()).stages
    home = {node.id: stage for stage in stages for node in stage.nodes}
    assert sum(len(stage.nodes) for stage in stages) == len(home) == graph.node_count()
    assert all(source < stage.index for stage in stages for source in stage.sources)
    starts = {home[graph.node_id(f"{branch}.0")].index for branch in range(len(lengths))}
    assert len({stages[index].worker.name for index in starts}) >= min(2, count)
    assert all(starts.isdisjoint(stages[index].sources) for index in starts)


@pytest.mark.parametrize(("gbit_per_s", "is_narrowed"), [(1, True), (10, False)])
def test_activations_are_narrowed_only_on_a_link_that_is_the_limit(llama, gbit_per_s, is_narrowed):
    like = {"memory": 2**30, "bandwidth_gbps": 900, "link_gbit_per_s": gbit_per_s}
    workers = with_hypothetical(fleet([]), [Hypothetical(name=name, **like) for name in "ab"])
    (route,) = plan(llama, DEMAND, workers, Wishes("spread")).stages[0].routes
    assert bool(route.narrow_from_bytes) == is_narrowed
