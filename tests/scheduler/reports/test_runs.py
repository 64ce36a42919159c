"""`lahar report`, and the files of a run's folder."""

import json
import shutil
import tracemalloc
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lahar.scheduler.reports import TimingLog, read_run, runs, write_reports
from lahar.scheduler.reports.runs import begin_folder
from support.commands import complaint, lahar, output
from support.timings import US, Simulation, Worker

REPORTS = ["graph.dot", "report.html", "report.json", "trace.json"]


@pytest.fixture(autouse=True)
def _working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name="run", seed=0, steps=40, **second):
    workers = [Worker("a"), Worker("b", **second)]
    return Simulation(workers, steps=steps, noise=0.1, seed=seed).save(Path(name))


def measured(*arguments):
    return json.loads(output(lahar("report", *arguments, "--json")))["measured"]


def append(path, events, **changes):
    with TimingLog(path, append=True) as log:
        for event in events:
            log.write(event.model_copy(update=changes))


def test_a_run_that_crashed_in_mid_line_gets_every_report():
    log = saved(link_ns=3000 * US) / "timing.jsonl"
    log.write_bytes(log.read_bytes()[:-100])
    assert "1. The link from a to b" in output(lahar("report", "run"))
    assert all(Path("run", name).stat().st_size for name in REPORTS)
    assert measured("run")["phases"]["decode"]["steps"] == 39


def test_the_files_alone_give_the_reports_of_the_run():
    simulation = Simulation([Worker("a"), Worker("b", host_ns=US)], noise=0.1)
    write_reports("direct", simulation.graph, simulation.measurements())
    output(lahar("report", simulation.save(Path("run")), "--out=rebuilt"))
    for name in REPORTS:
        assert Path("rebuilt", name).read_text() == Path("direct", name).read_text()


def test_a_folder_of_the_first_release_opens_and_keeps_its_report():
    shutil.copytree(Path(__file__).parent / "version-1", "old")
    before = Path("old/report.json").read_text()
    assert "Where the time went: released" in output(lahar("report", "old"))
    assert Path("old/report.json").read_text() == before
    assert Path("old/report.html").exists()
    old, new = json.loads(before)["measured"], measured("old")
    assert new["stages"] == old["stages"]
    for key in ("steps", "wall_ns", "setup_ns", "ns_per_step", "workers"):
        assert new["phases"]["graph"][key] == old["phases"]["graph"][key]
    assert ["on_host"] in [row["nodes"] for row in new["phases"]["graph"]["dispatches"]]
    assert all(row["achieved_gbps"] for row in new["phases"]["graph"]["dispatches"])


def test_a_schedulers_log_is_read_with_or_without_its_graph():
    first, second = Simulation([Worker("a")], name="first"), Simulation([Worker("b")], steps=9)
    append("log", first.events)
    append("log", second.events, program=2)
    append("log", first.events[:1], program=3)
    second.graph.save("graph.json")

    def first_dispatch(*flags):
        row = measured("log", *flags)["phases"]["decode"]["dispatches"][0]
        return row["worker"], row["nodes"], row["achieved_gbps"] is not None

    assert first_dispatch() == ("b", ["node 0"], False)
    assert first_dispatch("--graph=graph.json") == ("b", ["model.0"], True)
    assert first_dispatch("--program=1") == ("a", ["node 0"], False)
    assert "of 'first'" in complaint(lahar("report", "log", "--program=1", "--graph=graph.json"))
    assert "no events of program 4" in complaint(lahar("report", "log", "--program=4"))
    # The scheduler restarts, and gives the id to another graph.
    append("log", second.events)
    assert (measured("log")["phases"]["decode"]["steps"], measured("log")["reloads"]) == (9, 0)


def test_a_runs_log_finds_the_graph_beside_it():
    assert measured(saved() / "timing.jsonl") == measured("run")


def test_the_folder_of_a_schedulers_log_gets_a_fresh_report_each_time():
    for name in ("first", "second"):
        append("service/timing.jsonl", Simulation([Worker("a")], steps=5, name=name).events)
        output(lahar("report", "service"))
        assert json.loads(Path("service/report.json").read_text())["name"] == name


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "there is no timing log at"),
        ("", "has no events"),
        ("words\n", "line 1, is not JSON"),
    ],
)
def test_what_is_not_a_run_is_refused(content, words):
    Path("run").mkdir()
    if content is not None:
        Path("run/timing.jsonl").write_text(content)
    assert words in complaint(lahar("report", "run"))


def places_in(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


@settings(suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=True))
def test_a_log_with_any_values_gets_reports_or_a_refusal(random):
    simulation = Simulation([Worker("a", layers=1), Worker("b", layers=2, host_ns=US)], steps=7)
    lines = [event.model_dump(mode="json") | {"version": 1} for event in simulation.events]
    for holder, key in random.sample(list(places_in(lines)), random.choice([3, 30, 200])):
        if type(holder[key]) is int and key not in ("version", "program"):
            holder[key] = random.choice([0, 1, 2, 2**63 - 1, holder[key] // 2])
        elif key in ("stages", "gpu_runs", "returned_ns", "dispatch_ns", "batches", "nodes"):
            holder[key] = holder[key][1:]
        elif key in ("worker", "device"):
            holder[key] = random.choice(["a", "cpu", ""])
    begin_folder(Path("run"), simulation.graph)
    Path("run/timing.jsonl").write_text("\n".join(map(json.dumps, lines)))
    result = lahar("report", "run")
    if result.returncode:
        assert "which no graph can have" in complaint(result)
    else:
        json.loads(Path("run/report.json").read_text(), parse_constant=pytest.fail)


def changes(after, before):
    found = json.loads(output(lahar("report", after, "--against", before, "--json")))
    rows = found["phases"]["decode"]["changes"]
    return {row["name"]: row["verdict"] for row in rows if row["verdict"] != "same"}


def test_a_comparison_names_what_changed_and_no_noise():
    saved("base"), saved("slow", seed=1, layer_ns=800 * US), saved("far", seed=2, link_ns=900 * US)
    for seed in range(3, 8):
        assert changes(saved("again", seed), "base") == {}
    assert changes("slow", "base") == dict.fromkeys(
        ["whole gap", "GPU kernels b", "matmul"], "slower"
    )
    assert changes("base", "far") == dict.fromkeys(
        ["whole gap", "all wires", "wire a → b"], "faster"
    )
    assert set(changes(saved("short", steps=6), "far").values()) == {"too_few_samples"}
    lines = output(lahar("report", "slow", "--against=base")).splitlines()
    assert [(line.split()[0], line.split()[-1]) for line in lines[1:3]] == [
        ("whole", "slower"),
        ("GPU", "slower"),
    ]


def test_workers_that_restarted_under_new_names_are_compared_in_order():
    saved("base")
    workers = [Worker("host-71"), Worker("host-72", layer_ns=800 * US)]
    Simulation(workers, noise=0.1, seed=1).save(Path("restarted"))
    assert changes("restarted", "base") == dict.fromkeys(
        ["whole gap", "GPU kernels host-72", "matmul"], "slower"
    )


def test_unlike_runs_are_compared_by_kind_of_part_and_say_so():
    Simulation([Worker("a", layers=8)], noise=0.1, name="[b]whole\n").save(Path("whole"))
    found = changes(saved("split"), "whole")
    assert found == dict.fromkeys(["whole gap", "all wires", "host work"], "slower")
    text = " ".join(output(lahar("report", "split", "--against=whole")).split())
    assert "The graph went from [b]whole\\n to model." in text
    assert "from 1 worker on card of a to 2 workers on card of a and card of b." in text


def test_the_trace_has_tidy_threads_and_arrows_between_workers():
    output(lahar("report", saved(ahead_ns=10**10, host_ns=300 * US)))
    events = json.loads(Path("run/trace.json").read_text())["traceEvents"]
    names = {x["pid"]: x["args"]["name"] for x in events if x["name"] == "process_name"}
    threads, flows = defaultdict(list), defaultdict(dict)
    for event in events:
        if event["ph"] == "X":
            threads[event["pid"], event["tid"]].append(event)
        elif event["ph"] in "sf":
            flows[event["id"]][event["ph"]] = event
    for slices in threads.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(slices))
    crossings = defaultdict(list)
    for flow in flows.values():
        assert all(x["ts"] in [s["ts"] for s in threads[x["pid"], x["tid"]]] for x in flow.values())
        ends = names[flow["s"]["pid"]], names[flow["f"]["pid"]]
        crossings[ends].append(flow["f"]["ts"] - flow["s"]["ts"])
    assert crossings["a", "b"] == pytest.approx([50] * 40, abs=1)
    assert crossings["b", "a"] == pytest.approx([50] * 39, abs=1)
    dispatched = [x["args"]["nodes"] for x in events if x["name"] in ("matmul", "softmax")]
    assert len(dispatched) == 10 * 9
    assert dispatched[5:8] == [["model.5"], ["on_host"], ["model.6"]]


@pytest.mark.slow
def test_a_long_log_is_read_in_bounded_memory():
    peaks = []
    for steps in (2000, 10_000):
        folder = saved(str(steps), steps=steps)
        tracemalloc.start()
        read_run(folder)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_a_report_that_was_written_from_a_log_can_be_compared_against(tmp_path):
    slow = Simulation([Worker("a", layer_ns=900 * US)]).save(tmp_path / "slow")
    flags = ["--graph", slow / "timing.graph.json", "--out", tmp_path / "A"]
    output(lahar("report", slow / "timing.jsonl", *flags))
    fast = Simulation([Worker("a")]).save(tmp_path / "fast")
    assert "1.6 ms faster" in output(lahar("report", fast, "--against", tmp_path / "A"))
    assert "1.6 ms slower" in output(lahar("report", tmp_path / "A", "--against", fast))


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_of_a_long_log_a_sample_is_traced_and_every_step_is_counted(
    tmp_path, monkeypatch, separators
):
    monkeypatch.setattr(runs, "_MOST_TRACED", 100)
    monkeypatch.setattr(runs, "_TRACED_TOGETHER", 50)
    simulation = Simulation([Worker("a"), Worker("b")], steps=400)
    log = simulation.save(tmp_path) / runs.LOG
    events = map(json.loads, log.read_text().splitlines())
    log.write_text("".join(json.dumps(each, separators=separators) + "\n" for each in events))
    run, whole = runs.read_run(tmp_path), simulation.measured()
    sampled = runs.measure(run.graph, run.measurements)
    assert (sampled.untraced_steps, run.measurements.kept[-1].traced.step.step) == (300, 399)
    assert sampled.phases["decode"].tokens_per_s == whole.phases["decode"].tokens_per_s
    assert sampled.findings[0].at_stake_ns == pytest.approx(whole.findings[0].at_stake_ns, rel=0.03)
