import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lahar.protocol.errors import GraphError, LaharError
from lahar.protocol.graph import Graph
from lahar.scheduler.reports import Measurements, build_report, write_reports
from lahar.scheduler.reports.intervals import IntervalUnion


def report(run):
    return build_report(run.graph, run.measurements())


def phase(run, name="decode"):
    return report(run)["measured"]["phases"][name]


def columns(rows, *keys):
    return [tuple(row[key] for key in keys) for row in rows]


def test_without_events_the_report_is_the_static_analysis(run):
    found = build_report(run.graph, Measurements())
    measured = found.pop("measured")
    assert (measured["load_ns"], measured["stages"], measured["phases"]) == (None, [], {})
    assert not any(measured.values())
    assert found == run.graph.analyze().to_dict()


def test_each_node_is_judged_on_its_own_device(run):
    found = report(run)
    assert found["hardware"]["bandwidth_gbps"] == 100
    times_us = [node["estimated_bandwidth_time_us"] for node in found["nodes"]]
    assert times_us == pytest.approx([320 / 100e3, 64 / 100e3, 96 / 10e3, 64 / 10e3])
    assert columns(found["measured"]["stages"], "worker", "node_count") == [("w0", 2), ("w1", 2)]


def test_workgroups_come_from_the_most_sampled_decode_recording(run):
    before = run.graph.analyze()
    for recording, groups in enumerate([10, 20, 20, 30]):
        run.record(recording, run.dispatch("fused", 0, 1, groups=groups))
    split, merge = run.dispatch("split", 2, groups=50), run.dispatch("merge", 2, groups=2)
    run.record(0, split, merge, run.dispatch("numpy", 3, groups=9, domain="cpu_host"), stage=1)
    for recording in [0, 0, 0, 1, 1, 2, 2]:
        run.sample(recording, 5)
    for _ in range(9):
        run.sample(3, 5, phase="prefill")

    assert columns(report(run)["nodes"], "total_workgroups", "bandwidth_ceiling_pct") == [
        (20, 20),
        (20, 20),
        (50, 50),
        (1, None),
    ]
    assert run.graph.analyze() == before


def test_overlapping_steps_count_once_and_idle_time_not_at_all(run):
    for interval in [(0, 600), (400, 1000), (5000, 6000), (5500, 5900)]:
        run.step(*interval)
    found = phase(run)
    assert (found["steps"], found["tokens"], found["wall_ns"]) == (4, 4, 2000)
    assert found["tokens_per_s"] == 2e6


def test_a_decode_step_is_not_charged_for_the_prefill_it_queued_behind(run):
    run.step(0, 9000, phase="prefill", tokens=90)
    run.step(10, 9500)
    assert (phase(run, "prefill")["wall_ns"], phase(run)["wall_ns"]) == (9000, 500)
    assert (phase(run, "prefill")["tokens"], phase(run)["tokens"]) == (90, 1)


def test_a_step_splits_into_workers_and_the_rest_with_setup_apart(run):
    last = run.span(1, gpu_ns=200, host_ns=100)
    run.step(0, 9000, run.span(gpu_ns=400, sent_bytes=32, setup_ns=8000), last)
    run.step(9000, 10_000, run.span(gpu_ns=600, sent_bytes=32), last)
    found = phase(run)
    assert (found["wall_ns"], found["setup_ns"], found["ns_per_step"]) == (10_000, 8000, 1000)
    assert (found["tokens_per_s"], found["tokens_per_s_with_setup"]) == (1e6, 2e5)
    assert (found["other_ns_per_step"], found["overlap_ns_per_step"]) == (200, 0)
    keys = ("worker", "gpu_ns_per_step", "host_ns_per_step", "setup_ns", "sent_bytes")
    assert columns(found["workers"], *keys) == [("w0", 500, 0, 8000, 64), ("w1", 200, 100, 0, 0)]


def test_workers_that_run_at_once_leave_no_negative_times(run):
    run.step(0, 1000, *(run.span(stage, gpu_ns=100, setup_ns=850) for stage in (0, 1)))
    found = phase(run)
    assert (found["setup_ns"], found["ns_per_step"]) == (900, 100)
    assert (found["other_ns_per_step"], found["overlap_ns_per_step"]) == (0, 100)


def test_a_gpu_without_a_clock_is_not_blamed_on_the_wire(run):
    run.step(0, 1000, run.span(gpu_ns=None, host_ns=100, started_ns=5000, finished_ns=5900))
    found = phase(run)
    assert columns(found["workers"], "gpu_ns_per_step", "untimed_ns_per_step") == [(None, 800)]
    assert found["other_ns_per_step"] == 100


def test_sampled_steps_give_dispatches_layers_and_domains(run):
    run.record(0, run.dispatch("fused", 0, 1))
    run.record(0, run.dispatch("attn", 2), run.dispatch("softmax", 3, domain="cpu_host"), stage=1)
    last = run.span(1, recording=0, dispatch_ns=(32, 40))
    for fused_ns in (40, 56):
        run.step(0, 1, run.span(recording=0, dispatch_ns=(fused_ns,)), last)
    run.step(0, 1, run.span(recording=0), run.span(1))

    found = phase(run)
    assert (found["steps"], found["sampled_steps"]) == (3, 2)
    assert columns(found["dispatches"], "worker", "nodes", "mean_ns", "achieved_gbps") == [
        ("w0", ["project", "normalise"], 48, 8),
        ("w1", ["attend"], 32, 4),
        ("w1", ["finish"], 40, 1.6),
    ]
    assert columns(found["layers"], "layer_index", "gpu_ns_per_step", "host_ns_per_step") == [
        (0, 40, 0),
        (1, 40, 0),
        (None, 0, 40),
    ]
    assert columns(found["domains"], "domain", "ns_per_step") == [
        ("gpu_compute", 80),
        ("cpu_host", 40),
    ]
    assert [row["kernel"] for row in found["kernels"]] == ["fused", "softmax", "attn"]
    for table in ("dispatches", "layers", "domains", "kernels"):
        assert sum(row["share_pct"] for row in found[table]) == pytest.approx(100)


def test_dispatches_that_share_a_node_share_its_bytes(run):
    half = run.dispatch("half", 0)
    run.record(0, half, half, run.dispatch("fill"))
    run.sample(0, 10, 30, 7)
    found = phase(run)
    assert columns(found["dispatches"], "mean_ns", "achieved_gbps") == [(10, 8), (30, 8), (7, None)]
    assert columns(found["layers"], "layer_index", "gpu_ns_per_step") == [(0, 40), (None, 7)]
    assert found["kernels"][0]["dispatches_per_step"] == 2


def test_shapes_of_step_are_weighted_by_their_samples(run):
    common = run.dispatch("common", 0)
    run.record(0, common, run.dispatch("shallow", 1))
    run.record(1, common, run.dispatch("deep", 1))
    for recording in (0, 0, 0, 1):
        run.sample(recording, 10, 40)
    assert columns(phase(run)["dispatches"], "kernel", "samples", "mean_ns", "ns_per_step") == [
        ("common", 4, 10, 10),
        ("shallow", 3, 40, 30),
        ("deep", 1, 40, 10),
    ]


def test_bandwidth_follows_the_size_of_the_step(run):
    run.record(0, run.dispatch("matmul", 0), run.dispatch("attn", 2))
    run.sample(0, 64, 64, phase="prefill", tokens=4, depth=10)
    run.sample(0, 64, 64, tokens=4, sequences=4)
    run.sample(0, 0, 0, phase="graph")
    assert columns(phase(run, "prefill")["dispatches"], "achieved_gbps") == [(8,), (9,)]
    assert columns(phase(run, "decode")["dispatches"], "achieved_gbps") == [(8,), (None,)]
    assert columns(phase(run, "graph")["dispatches"], "achieved_gbps") == [(None,), (None,)]


def test_other_programs_and_unmatched_samples_are_left_out(run):
    run.record(0, run.dispatch("matmul", 0))
    run.sample(0, 5, program=8)
    run.sample(1, 5)
    run.sample(0, 5, 5)
    assert (phase(run)["steps"], phase(run)["sampled_steps"]) == (2, 0)


def test_timings_of_another_graph_are_refused(run):
    with pytest.raises(GraphError, match="of another graph"):
        build_report(Graph(), run.measurements())


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40))))
def test_the_union_of_intervals_matches_brute_force(intervals):
    union = IntervalUnion()
    covered = {instant for interval in intervals for instant in range(*interval)}
    assert sum(union.add(*interval) for interval in intervals) == len(covered)


def test_reports_are_written_to_a_new_folder(run, tmp_path):
    run.record(0, run.dispatch("matmul", 0))
    run.sample(0, 5)
    write_reports(out := tmp_path / "new" / "out", run.graph, run.measurements())
    assert json.loads((out / "report.json").read_text()) == report(run)
    assert (out / "graph.dot").read_text().startswith("digraph")
    with pytest.raises(LaharError, match="cannot write reports"):
        write_reports(out / "graph.dot", run.graph, run.measurements())


def test_a_kernel_that_only_prepares_a_node_gets_none_of_its_operations(run):
    run.record(0, run.dispatch("round", 0), run.dispatch("matmul", 0), run.dispatch("matmul", 0))
    run.sample(0, 20, 16, 16)
    rows = build_report(run.graph, run.measurements())["measured"]["phases"]["decode"]["dispatches"]
    assert [row["achieved_gflops"] for row in rows] == [None, 2 * 8 * 8 / 32, 2 * 8 * 8 / 32]


def test_a_kernel_that_took_only_the_sampled_tokens_is_rated_by_those(run):
    whole = run.dispatch("matmul", 0)
    run.record(0, whole.model_copy(update={"sampled_only": True}))
    run.record(1, whole)
    for recording in (0, 1):
        run.sample(recording, 16, phase="prefill", tokens=50)
    rates = [row["achieved_gflops"] for row in phase(run, "prefill")["dispatches"]]
    assert rates == [2 * 8 * 8 / 16, 50 * 2 * 8 * 8 / 16]
