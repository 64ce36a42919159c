import json
import re
import subprocess
import sysconfig
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from lahar import Graph, Model, connect, local_cluster
from support import reference
from support.commands import complaint, lahar, lahar_process, output
from support.graphs import X, check_mixed
from support.models import tiny_gguf
from support.reference import LOGIT_TOLERANCE
from support.tools import ROOT

GREEDY = ["--temperature=0", "-n6"]


def printed(*arguments, **options):
    return json.loads(output(lahar(*arguments, "--json", **options)))


def test_the_installed_command_and_its_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    command = [Path(sysconfig.get_path("scripts"), "lahar"), "--version"]
    assert subprocess.check_output(command, text=True) == f"lahar {version}\n"


@pytest.mark.parametrize(
    ("flags", "text"),
    [(["--raw"], "é the"), ([], "<|im_start|>user\né the<|im_end|>\n<|im_start|>assistant\n")],
)
def test_run_gives_the_tokens_of_transformers(running, tiny_folder, flags, text):
    tokenizer = tokenizers.Tokenizer.from_file("tiny/tokenizer.json")
    prompt = tokenizer.encode(text).ids
    result = printed("run", "tiny", "é the", *flags, *GREEDY, running)
    assert result["prompt_tokens"] == prompt
    assert result["tokens"] == reference.greedy(tiny_folder, prompt, 6)
    assert (result["text"], result["finish_reason"]) == (
        tokenizer.decode(result["tokens"]),
        "length",
    )
    assert result["stages"] == [
        {"worker": "worker-0", "device": "cpu", "layers": [0, 1]},
        {"worker": "worker-1", "device": "cpu", "layers": [2, 2]},
    ]
    assert all(value > 0 for value in result["timings"].values())


def test_run_streams_the_answer_to_stdout_and_the_times_to_stderr(running):
    result = lahar("run", "tiny", "-", *GREEDY, running, stdin=b"\xef\xbb\xbfhello")
    assert output(result) == printed("run", "tiny", "hello", *GREEDY, running)["text"] + "\n"
    assert re.search(r"Where the time went: tiny\n.*Prefill: .*Decode: ", result.stderr, re.S)


def test_a_terminal_gets_a_progress_bar(running, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    result = lahar("run", "tiny", "hello", "-n1", "--json", running)
    assert "Loading" in result.stderr
    assert len(json.loads(output(result))["tokens"]) == 1


def test_run_reports_a_seed_that_repeats_it(running):
    first = printed("run", "tiny", "hello", "-n12", running)
    again = printed("run", "tiny", "hello", "-n12", "--seed", first["seed"], running)
    assert again["tokens"] == first["tokens"]


@pytest.mark.parametrize("narrow", ["--top-k=1", "--top-p=0.001", "--min-p=1"])
def test_each_filter_can_leave_only_the_likeliest_token(running, narrow):
    greedy = printed("run", "tiny", "hello", *GREEDY, running)
    assert (
        printed("run", "tiny", "hello", "-n6", "--temperature=5", narrow, running)["tokens"]
        == greedy["tokens"]
    )


def test_run_stops_at_the_end_of_the_context(running):
    result = printed("run", "tiny", "a", "--raw", "--temperature=0", "--context=5", running)
    assert (len(result["prompt_tokens"]), len(result["tokens"])) == (2, 3)


def test_run_is_not_misled_by_the_users_files_or_terminal():
    for name in ("worker", "scheduler", "numpy"):
        Path(f"{name}.py").write_text("raise SystemExit('shadowed')")
    command = ["run", tiny_gguf("model.gguf"), "😀", "--raw", "-n20", "--seed=1", "--device=cpu"]
    settings = {"PYTHONSAFEPATH": "1", "PYTHONIOENCODING": "ascii"}
    assert "\\u" in output(lahar_process(*command, env=settings))


def test_out_holds_the_log_the_drawing_and_the_measured_report():
    result = printed("run", "tiny", "hello", *GREEDY, "--workers=2", "--out=deep/out")
    out, graph = Path("deep/out"), Model("tiny").graph
    events = [json.loads(line) for line in (out / "timing.jsonl").read_text().splitlines()]
    steps = [event for event in events if event["event"] == "step"]
    assert [step["tokens"] for step in steps] == [len(result["prompt_tokens"]), 1, 1, 1, 1, 1]
    manual = (ROOT / "docs" / "reports.md").read_text()
    for fields in (*events, *steps[0]["stages"], *events[0]["stages"]):
        assert [key for key in fields if not re.search(rf"[`.]{key}[`\[]", manual)] == []
    assert (out / "graph.dot").read_text().startswith("digraph")

    report = json.loads((out / "report.json").read_text())
    hardware = events[0]["stages"][0]["hardware"]
    assert report["hardware"]["bandwidth_gbps"] == hardware["bandwidth_gbps"] > 0
    assert report["hardware"]["compute_units"] == hardware["compute_units"]
    decode = report["measured"]["phases"]["decode"]
    assert [w["worker"] for w in decode["workers"] if w["gpu_ns_per_step"] > 0] == [
        "worker-0",
        "worker-1",
    ]
    assert {row["layer_index"] for row in decode["layers"] if row["gpu_ns_per_step"] > 0} == {
        None,
        0,
        1,
        2,
    }
    read_ns = [step["delivered_ns"] for step in steps]
    seen_ns = result["timings"]["last_token_ns"] - result["timings"]["first_token_ns"]
    assert read_ns[-1] - read_ns[0] == pytest.approx(seen_ns, rel=0.05)
    assert abs(decode["gaps"]["unexplained_ns_per_gap"]) < 0.05 * decode["gaps"]["mean_ns"]
    assert "gpu_compute" in [row["domain"] for row in decode["domains"]]
    covered = {name for dispatch in decode["dispatches"] for name in dispatch["nodes"]}
    assert covered == {node.name for node in graph.nodes}
    for node in report["nodes"]:
        dispatched = [d["workgroups"] for d in decode["dispatches"] if node["id"] in d["node_ids"]]
        assert node["workgroups"] in dispatched
    assert (
        json.loads(output(lahar("analyze", out / "report.json", "--format=json")))["node_count"]
        == 56
    )


def test_submit_prints_and_saves_the_outputs(running):
    command = ["submit", "mixed.json", "--input", "x=x.npy"]
    check_mixed(printed(*command, running))
    assert output(lahar(*command, "--workers=2", "--repeat=3", "--out=out")).startswith(
        "y: float32 [5, 32]\n"
    )
    with np.load("out/outputs.npz") as outputs:
        check_mixed(outputs)
    measured = json.loads(Path("out/report.json").read_text())["measured"]["phases"]["graph"]
    assert measured["steps"] == 3
    assert {row["domain"] for row in measured["domains"]} == {
        "gpu_compute",
        "gpu_transfer",
        "cpu_host",
    }


@pytest.mark.parametrize("saved", [X.astype(">f8"), np.asfortranarray(X)])
def test_submit_reads_any_layout_of_npy(running, saved):
    np.save("a=b.npy", saved)
    check_mixed(printed("submit", "mixed.json", "--input=x=a=b.npy", running))


def test_submit_writes_null_for_what_json_cannot_hold(running):
    graph = Graph()
    graph.output(graph.apply("copy", graph.input("x", (3,)), name="file"))
    graph.save("copy.json")
    np.save("x.npy", [np.nan, np.inf, 1])
    assert printed("submit", "copy.json", "--input=x=x.npy", "--out=out", running) == {
        "file": [None, None, 1]
    }


def test_submit_gives_outputs_plain_names_in_its_archive(running):
    graph = Graph()
    x = graph.input("x", (1,))
    for name in ("../../x", "_/_/x", "/etc/x", "C:\\x", "block/out"):
        x = graph.output(graph.apply("add", x, x, name=name))
    graph.save("names.json")
    np.save("x.npy", [1.0])
    printed("submit", "names.json", "--input=x=x.npy", "--out=out", running)
    with np.load("out/outputs.npz") as outputs:
        found = {name: array.item() for name, array in outputs.items()}
    assert found == {"_/_/x_": 2, "_/_/x": 4, "_etc/x": 8, "C__x": 16, "block/out": 32}


def test_submit_refuses_a_number_that_float32_cannot_hold(running):
    np.save("x.npy", np.full(X.shape, 1e300))
    result = lahar("submit", "mixed.json", "--input=x=x.npy", running)
    assert (result.returncode, "beyond float32's limit" in result.stderr) == (2, True)


def test_a_saved_model_graph_gives_the_logits_of_run_and_keeps_its_state(tiny_folder):
    on_numpy = "--workers=2", "--device=cpu"
    ran = printed("run", "tiny", "a<|bos|>a<|bos|>a", "--raw", *GREEDY, *on_numpy)
    pair = ran["prompt_tokens"][:2]
    assert ran["prompt_tokens"] == pair * 3
    np.save("pair.npy", pair)
    assert output(lahar("graph", "tiny", "-o", "tiny.json")) == ""
    submitted = printed(
        "submit",
        "tiny.json",
        "--weights=tiny",
        "--input=tokens=pair.npy",
        "--repeat=3",
        *on_numpy,
    )
    assert submitted["next_token"] == ran["tokens"][:1]
    expected = reference.logits(tiny_folder, pair * 3)[-1:]
    np.testing.assert_allclose(submitted["logits"], expected, atol=LOGIT_TOLERANCE)
    model = Model("tiny")
    with local_cluster(device="cpu") as address, connect(address) as client:
        direct = client.load(model.graph, weights=model.weights).step({"tokens": pair * 3})
    np.testing.assert_allclose(submitted["logits"], direct["logits"], atol=LOGIT_TOLERANCE)


def test_graph_and_analyze():
    output(lahar("graph", "tiny", "-o", "tiny.json", "--context=77"))
    assert Graph.load("tiny.json").assumed_decode_seq_len == 77
    assert "tiny" in output(lahar("analyze", "tiny.json"))
    assert output(lahar("analyze", "tiny.json", "--format=dot")).startswith("digraph")
    assert json.loads(output(lahar("analyze", "mixed.json", "--format=json")))["node_count"] == 6


def test_the_kv_cache_flag_reaches_the_graph(running):
    output(lahar("graph", "tiny", "-o", "tiny.json", "--kv-cache=tq4"))
    assert "tq_attention" in {node.op for node in Graph.load("tiny.json").nodes}
    for command in (["run", "tiny", "a", "-n2"], ["bench", "tiny", "-p0", "-n2", "--repeat=1"]):
        printed(*command, "--kv-cache=tq3", "--out=out", running)
        assert '"tq_attention"' in Path("out/report.json").read_text()


def test_flags_for_the_other_kind_of_cluster_are_refused(running):
    submit = ["submit", "mixed.json", "--input=x=x.npy"]
    assert "config decides" in complaint(lahar(*submit, running, "--allow-custom-kernels"))
    assert "is for --connect" in complaint(lahar(*submit, "--key-file=key"))


def test_analyze_takes_other_hardware():
    def first_node(*flags):
        node = json.loads(output(lahar("analyze", "mixed.json", "--format=json", *flags)))["nodes"][
            0
        ]
        return node["estimated_bandwidth_time_us"], node["bandwidth_ceiling_pct"]

    # One workgroup of two waves moves a matrix of 32 by 32, and a row in and out.
    assert first_node() == (None, None)
    assert first_node("--bandwidth=2", "--compute-units=5", "--wave-size=32") == (2.176, 10)
    assert "finite" in complaint(lahar("analyze", "mixed.json", "--bandwidth=inf"))


def test_bench_runs_the_work_that_it_reports(running):
    flags = ["-p20", "-n5", "--depth=70", "--streams=3", "--repeat=2", "--out=out"]
    result = printed("bench", "tiny", *flags, running)
    for phase in ("prefill", "decode"):
        low, high = sorted(result[f"{phase}_runs"])
        assert 0 < low <= result[f"{phase}_tokens_per_s"] <= high
    phases = json.loads(Path("out/report.json").read_text())["measured"]["phases"]
    assert phases["prefill"]["tokens"] + phases["decode"]["tokens"] >= 3 * 3 * (20 + 70 + 5)


def test_bench_prints_only_the_phases_that_ran():
    text = output(lahar("bench", "tiny", "-p0", "-n4", "--no-timing", "--device=cpu"))
    assert re.fullmatch(r"tiny on 1 worker \(cpu\), 1 stream\ndecode +4 .* tokens/s .*\n", text)


def test_status(running):
    graph = Graph("[red]\x1b[31m")
    graph.output(graph.apply("copy", graph.input("x", (1,)), layer=4))
    with connect(running.partition("=")[2]) as client, client.load(graph):
        text, status = output(lahar("status", running)), printed("status", running)
    assert re.search(r"worker-0 +\d+ +cpu .* 4 to 4", text)
    assert "Loaded: [red]\\x1b[31m\n" in text
    assert status["graphs"] == [graph.name]
    assert [(w["name"], w["layers"]) for w in status["workers"]] == [
        ("worker-0", [4, 4]),
        ("worker-1", None),
    ]


def test_names_survive_a_terminal_that_is_not_utf8(running):
    graph, terminal = Graph("é"), {"PYTHONIOENCODING": "ascii"}
    graph.output(graph.apply("copy", graph.input("x", (1,))))
    with connect(running.partition("=")[2]) as client, client.load(graph):
        assert "Loaded: \\xe9" in output(lahar_process("status", running, env=terminal))
        assert (
            "é"
            in json.loads(output(lahar_process("status", running, "--json", env=terminal)))[
                "graphs"
            ]
        )


def test_a_device_that_is_listed_can_be_chosen():
    device = next(device for device in printed("devices")["devices"] if not device["problem"])
    assert device["name"] in output(lahar("devices"))
    result = printed("run", "tiny", "a", "-n1", "--device", device["index"])
    assert result["stages"][0]["device"] == device["name"]
