from collections import Counter
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lahar import BufferKind, ExecDomain, Graph, GraphError, LaharError, Model
from lahar.scheduler.planning.memory import Demand
from lahar.scheduler.planning.placement import spread
from support.models import tiny_checkpoint
from support.workers import fleet, offer

DEMAND = Demand(context=64, sequences=1, step_tokens=4)
MATRIX_BYTES = 64 * 64 * 4


def place(graph, demand, workers, used_bytes):
    return spread(graph, demand, fleet(workers, used_bytes))


def matrix(graph, name):
    return graph.buffers.get(name) or graph.stored_weight(name, (64, 64), "f32", "0" * 64)


@st.composite
def graphs(draw):
    """Any DAG, with shared weights, state, declared dependencies and host syncs."""
    graph = Graph()
    values = [graph.input("x", ("tokens", 64))]
    caches = [graph.state(name, 64) for name in "kv"]
    for _ in range(draw(st.integers(1, 14))):
        a, b = (draw(st.sampled_from(values)) for _ in "ab")
        op, operands, options = draw(
            st.sampled_from(
                [
                    ("matmul", [a, matrix(graph, f"w{draw(st.integers(0, 9))}")], {}),
                    ("add", [a, b], {}),
                    ("add", [a, b], {"domain": "cpu_host"}),
                    ("copy", [a], {"domain": "gpu_transfer"}),
                    ("kv_cache_write", [a, draw(st.sampled_from(caches))], {}),
                    ("flash_attn", [a, *caches], {"head_dim": 64}),
                ]
            )
        )
        result = graph.apply(op, *operands, layer=draw(st.none() | st.integers(0, 5)), **options)
        values += [result] * (op != "kv_cache_write")
        node = graph.node_count() - 1
        graph.set_host_sync(node, draw(st.integers(0, 5)) == 5)
        if node and draw(st.booleans()):
            graph.add_dependency(node, draw(st.integers(0, node - 1)))
    graph.output(graph.apply("copy", values[-1]))
    graph.validate()
    return graph


@st.composite
def clusters(draw):
    sizes = st.integers(1, 16).map(lambda matrices: matrices * MATRIX_BYTES)
    free = {uuid: draw(sizes) for uuid in "abc"}
    return [
        offer(
            f"w{number}",
            free[uuid],
            uuid=uuid,
            max_memory=draw(st.none() | sizes),
            is_host=uuid == "c",
        )
        for number, uuid in enumerate(
            draw(st.lists(st.sampled_from("abc"), min_size=1, max_size=4))
        )
    ]


def nodes_of(stage):
    return [node for batch in stage.batches for node in batch]


def roomy(count):
    return [offer(f"w{number}") for number in range(count)]


@given(graphs(), st.integers(1, 5))
def test_stages_are_runs_of_batches_that_hold_each_node_once(graph, workers):
    stages = place(graph, DEMAND, roomy(workers), {}).stages
    ordered = [node for stage in stages for node in nodes_of(stage)]
    place_of = {node.id: at for at, node in enumerate(ordered)}
    assert sorted(node.id for node in ordered) == list(range(graph.node_count()))
    for id, needed in enumerate(graph.dependencies()):
        assert all(place_of[earlier] < place_of[id] for earlier in needed)
    batches = [list(nodes) for _, nodes in groupby(ordered, lambda n: (n.domain, n.layer_index))]
    assert [list(batch) for stage in stages for batch in stage.batches] == batches
    assert len({stage.worker.name for stage in stages}) == len(stages)
    assert [stage.index for stage in stages] == list(range(len(stages)))


@given(graphs(), st.integers(1, 5))
def test_routes_carry_every_crossing_and_every_wait(graph, workers):
    stages = place(graph, DEMAND, roomy(workers), {}).stages
    home = {node.id: stage.index for stage in stages for node in nodes_of(stage)}
    maker = {node.outputs[0]: home[node.id] for node in graph.nodes}
    expected = {}
    for node in graph.nodes:
        here = home[node.id]
        for name in maker.keys() & node.inputs:
            if graph.buffers[name].kind is BufferKind.STATE:
                assert maker[name] == here
            expected.setdefault((maker[name], here), set()).add(name)
        for earlier in node.depends_on:
            expected.setdefault((home[earlier], here), set())
        for later in range(here, len(stages)) if node.requires_host_sync else ():
            expected.setdefault((here, later), set())
    routes = {(s.index, route.stage): set(route.buffers) for s in stages for route in s.routes}
    assert routes == {ends: names for ends, names in expected.items() if ends[0] != ends[1]}
    for stage in stages:
        assert set(stage.sources) == {source for source, target in routes if target == stage.index}
        assert all(source < stage.index for source in stage.sources)
        assert all(
            route.address == stages[route.stage].worker.addresses[0] for route in stage.routes
        )


@given(graphs(), clusters(), st.integers(0, 2 * MATRIX_BYTES))
def test_memory_is_respected(graph, workers, used):
    try:
        stages = place(graph, DEMAND, workers, {"w0": used}).stages
    except LaharError as error:
        assert "does not fit in memory" in str(error)  # noqa: PT017
        return
    on_device = Counter({workers[0].device.uuid: used})
    for stage in stages:
        worker, device = stage.worker, stage.worker.device
        local = (n for n in nodes_of(stage) if device.is_host or n.domain != ExecDomain.CPU_HOST)
        names = {name for node in local for name in node.inputs}
        kinds = Counter(graph.buffers[name].kind for name in names)
        resident = kinds[BufferKind.WEIGHT] * MATRIX_BYTES + kinds[BufferKind.STATE] * 64 * 64 * 2
        assert stage.memory_bytes >= resident
        if stage.memory_bytes:
            already = used if worker.name == "w0" else 0
            assert stage.memory_bytes + already <= (worker.max_memory or device.free_bytes)
            on_device[device.uuid] += stage.memory_bytes
            assert on_device[device.uuid] <= device.free_bytes


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return Model(tiny_checkpoint(folder, num_hidden_layers=12, tie_word_embeddings=True)).graph


def layers(graph, workers):
    return [stage.layers for stage in place(graph, DEMAND, workers, {}).stages]


def test_equal_workers_get_equal_layers_in_a_chain(llama):
    stages = place(llama, DEMAND, roomy(3), {}).stages
    assert [stage.layers for stage in stages] == [(0, 3), (4, 7), (8, 11)]
    assert [stage.sources for stage in stages] == [(), (0,), (1,)]


def test_layers_follow_memory(llama):
    assert layers(llama, [offer("a", 2**31), offer("b", 2**30)]) == [(0, 7), (8, 11)]


def test_a_worker_without_room_is_passed_over(llama):
    assert layers(llama, [offer("a"), offer("b", max_memory=10), offer("c")]) == [(0, 5), (6, 11)]


def test_a_tied_embedding_is_on_both_ends(llama):
    stages = place(llama, DEMAND, roomy(3), {}).stages
    holds = [any(w.name == "token_embd.weight" for w in stage.weights) for stage in stages]
    assert holds == [True, False, True]


def test_a_model_that_fits_no_worker_alone_fits_two_devices_but_not_a_shared_one(llama):
    room = sum(b.nbytes({}) for b in llama.buffers.values() if b.kind is BufferKind.WEIGHT)
    assert len(layers(llama, [offer("a", room), offer("b", room)])) == 2
    with pytest.raises(LaharError, match=r"does not fit in memory: it needs about .* Add a worker"):
        layers(llama, [offer("a", room, uuid="one"), offer("b", room, uuid="one")])


def test_a_step_past_the_binding_limit_is_refused(llama):
    with pytest.raises(GraphError, match="can take 209,715 at a time"):
        place(llama, Demand(64, 1, 10**6), roomy(1), {})


def test_state_that_no_node_uses_gets_no_pages():
    graph = Graph()
    graph.state("unused", 8)
    graph.output(graph.apply("copy", graph.input("x", (1,))))
    assert place(graph, Demand(2**31 - 1, 1024, None), roomy(1), {}).limits.kv_pages == 0
