import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lahar.protocol.graph import Graph, HardwareInfo

# 100 waves fill it, so a ceiling in percent equals the number of waves.
DEVICE = HardwareInfo(bandwidth_gbps=2, compute_units=25, wave_size=64)
UNKNOWN = HardwareInfo()
KIB = 1024


def lone_node(
    hardware=DEVICE, groups=100, threads=64, size=1000, flops=0, domain="gpu_compute", sync=False
):
    graph = Graph()
    graph.set_hardware_context(hardware)
    node = graph.add_node("add", "node")
    graph.set_workgroups(node, groups)
    graph.set_threads_per_workgroup(node, threads)
    graph.set_cost_estimate(node, read_bytes=size, flops=flops)
    graph.set_exec_domain(node, domain)
    graph.set_host_sync(node, sync)
    return graph.analyze().nodes[0]


@pytest.mark.parametrize(
    ("node", "bottleneck"),
    [
        ({"sync": True, "domain": "gpu_transfer"}, "host_sync"),
        ({"domain": "cpu_host"}, "host_sync"),
        ({"domain": "gpu_transfer", "groups": 1}, "transfer"),
        ({"groups": 1}, "occupancy"),
        ({"groups": 34}, "occupancy"),
        ({"groups": 35}, "memory_bandwidth"),
        ({"hardware": UNKNOWN, "groups": 8, "size": 10**9}, "launch_latency"),
        ({"hardware": UNKNOWN, "groups": 9, "size": 10**9}, "memory_bandwidth"),
        ({"hardware": UNKNOWN, "groups": 32, "size": 256 * KIB}, "launch_latency"),
        ({"hardware": UNKNOWN, "groups": 32, "size": 256 * KIB + 1}, "memory_bandwidth"),
        ({"hardware": UNKNOWN, "groups": 33}, "memory_bandwidth"),
        ({"flops": 1999}, "memory_bandwidth"),
        ({"flops": 2000}, "unknown"),
        ({"flops": 7999}, "unknown"),
        ({"flops": 8000}, "compute"),
        ({"flops": 8000, "size": 0}, "memory_bandwidth"),
    ],
)
def test_bottlenecks_at_each_threshold(node, bottleneck):
    found = lone_node(**node)
    assert found.bottleneck == bottleneck
    assert found.bottleneck_reason


@pytest.mark.parametrize(
    ("node", "ceiling_pct"),
    [
        ({"groups": 10, "threads": 1}, 10),
        ({"groups": 10, "threads": 65}, 20),
        ({"groups": 101}, 100),
        ({"domain": "gpu_transfer"}, None),
        ({"hardware": HardwareInfo(compute_units=25)}, None),
        ({"hardware": HardwareInfo(wave_size=64)}, None),
    ],
)
def test_ceilings(node, ceiling_pct):
    assert lone_node(**node).bandwidth_ceiling_pct == ceiling_pct


@pytest.mark.parametrize(
    ("node", "time_us"),
    [
        ({}, 0.5),
        ({"size": 0}, None),
        ({"hardware": UNKNOWN}, None),
        ({"hardware": HardwareInfo(bandwidth_gbps=5e-324)}, None),
    ],
)
def test_bandwidth_times(node, time_us):
    assert lone_node(**node).estimated_bandwidth_time_us == time_us


def test_hotspots_are_the_twelve_largest_and_ops_descend():
    graph = Graph()
    for size in range(1, 16):
        node = graph.add_node("copy" if size < 4 else "add", f"n{size}")
        graph.set_cost_estimate(node, size, 2 * size, 3 * size, flops=1)
    analysis = graph.analyze()
    assert [spot.total_bytes for spot in analysis.hotspots] == list(range(90, 18, -6))
    assert analysis.hotspots[0].estimated_share_pct == 12.5
    assert [(each.op, each.count) for each in analysis.op_counts] == [("add", 12), ("copy", 3)]
    assert (analysis.total_read_bytes, analysis.total_write_bytes) == (120, 240)
    assert (analysis.total_weight_bytes, analysis.total_bytes) == (360, 720)
    assert analysis.total_flops == 15


@st.composite
def dags(draw):
    ids = draw(st.permutations(range(draw(st.integers(1, 9)))))
    return {
        node: draw(st.lists(st.sampled_from(ids[:rank]), unique=True)) if rank else []
        for rank, node in enumerate(ids)
    }


def chains_to(node, waits_for):
    """Every path from a root, those through earlier-declared dependencies first."""
    chains = [chain for wait in waits_for[node] for chain in chains_to(wait, waits_for)]
    return [[*chain, node] for chain in chains or [[]]]


def fifo_order(waits_for):
    order = [node for node in sorted(waits_for) if not waits_for[node]]
    for index, _ in enumerate(order):
        done = set(order[: index + 1])
        order += [x for x in sorted(waits_for) if x not in order and done >= set(waits_for[x])]
    return order


@settings(derandomize=True, deadline=None, max_examples=150)
@given(dags())
def test_structure_matches_brute_force(waits_for):
    graph = Graph()
    ids = sorted(waits_for)
    for node in ids:
        graph.add_node("add", f"n{node}")
    edges = [(wait, node) for node in ids for wait in waits_for[node]]
    for wait, node in edges:
        graph.add_dependency(node, wait)
    order = fifo_order(waits_for)
    depths = [max(map(len, chains_to(node, waits_for))) - 1 for node in ids]
    path = max((chain for node in order for chain in chains_to(node, waits_for)), key=len)
    dependents = [sum(wait == node for wait, _ in edges) for node in ids]
    widths = tuple(depths.count(depth) for depth in range(len(path)))

    analysis = graph.analyze()
    assert graph.topological_order() == order
    assert [node.id for node in analysis.critical_path] == path
    assert [node.depth for node in analysis.nodes] == depths
    assert [node.dependent_count for node in analysis.nodes] == dependents
    assert {node.id for node in analysis.nodes if node.is_on_critical_path} == set(path)
    assert [(edge.from_id, edge.to_id) for edge in analysis.edges] == edges
    assert (analysis.depth_widths, analysis.max_parallel_width) == (widths, max(widths))
    assert (analysis.root_count, analysis.leaf_count) == (widths[0], dependents.count(0))
    assert analysis.max_depth == analysis.critical_path_edge_count == len(path) - 1


def test_a_long_chain_needs_no_recursion():
    graph = Graph()
    x = graph.input("x", (4,))
    for _ in range(3000):
        x = graph.apply("copy", x)
    assert graph.analyze().critical_path_node_count == 3000


def test_the_largest_shapes_do_not_overflow():
    graph = Graph()
    graph.set_hardware_context(DEVICE)
    graph.apply("softmax", graph.input("x", (2**30,) * 8))
    assert json.loads(graph.analyze().to_json())["total_bytes"] == 2**243


def test_the_report_of_an_empty_graph(tmp_path):
    Graph("empty").write_json_report(tmp_path / "report.json")
    counts = """node_count edge_count root_count leaf_count max_depth critical_path_node_count
        critical_path_edge_count max_parallel_width assumed_decode_seq_len total_read_bytes
        total_write_bytes total_weight_bytes total_bytes total_flops"""
    tables = ["depth_widths", "op_counts", "critical_path", "hotspots", "nodes", "edges"]
    assert json.loads((tmp_path / "report.json").read_text()) == {
        "format": "lahar-report",
        "version": 1,
        "name": "empty",
        "hardware": UNKNOWN.model_dump(),
        **dict.fromkeys(counts.split(), 0),
        **{table: [] for table in tables},
    }


def test_the_json_is_ascii_and_loses_nothing():
    graph = Graph('"\x9b名\n')
    graph.apply("copy", graph.apply("copy", graph.input("x", (4,)), name="\x1b[2J"))
    analysis = graph.analyze()
    assert analysis.to_json().isascii()
    assert json.loads(analysis.to_json()) == analysis.to_dict()
