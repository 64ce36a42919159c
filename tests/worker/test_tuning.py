from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from unittest.mock import patch
from uuid import uuid4

import pytest
import trio
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lahar.protocol.paths import cache_dir
from lahar.worker.calibration import calibrate
from lahar.worker.gpu.backend import open_gpu
from lahar.worker.kernels import tuning
from lahar.worker.kernels.matvec import Matvec
from lahar.worker.kernels.tuning import Tuner
from support.gpu import F16, RandomGraph, compare, narrowed, run_of, slow
from support.projections import projection

COSTS_NS = {
    "a": {"slow": 9, "fast": 2, "middling": 5},
    "b": {"good": 1, "bad": 7},
    "c": {"only": 3},
}
BEST = ["fast", "good", "only"]


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAHAR_CACHE", str(tmp_path))


@pytest.fixture
def info(gpu):
    return replace(gpu.device.info, kind="discrete", timestamp_bits=64)


def tune(info, costs_ns=COSTS_NS, slowness=lambda seconds: 1, wrong=()):
    """What a new tuner picks, and whether it measured anything. A run takes a pretended 10 ms."""
    runs = []

    def seconds():
        return len(runs) / 100

    def run(plan):
        runs.append(plan)
        return [costs_ns[d.problem][d.variant] * slowness(seconds()) for d in plan.dispatches]

    def lower(choose):
        picks = [SimpleNamespace(problem=p, variant=choose(p, [*c])) for p, c in costs_ns.items()]
        return SimpleNamespace(dispatches=picks)

    @contextmanager
    def timers(plans):
        yield [partial(run, plan) for plan in plans]

    def is_right(plan, problem, choose):
        return choose(problem, [*costs_ns[problem]]) not in wrong

    plainest = SimpleNamespace(dispatches=[SimpleNamespace(variant="plainest")])
    trials = SimpleNamespace(timers=timers, is_right=is_right, reference=lambda: plainest)
    with patch.object(tuning, "time", SimpleNamespace(perf_counter=seconds)):
        plan = Tuner(info).plan(lower, trials)
    return [d.variant for d in plan.dispatches], bool(runs)


def test_winners_are_measured_once_for_each_device(info):
    assert tune(info) == (BEST, True)
    assert tune(info) == (BEST, False)
    assert tune(replace(info, driver="newer")) == (BEST, True)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.floats(0.01, 0.35), max_size=3), st.permutations(range(100, 105)))
def test_clocks_that_rise_while_it_measures_favour_no_variant(info, waits, costs):
    jumps = list(accumulate(waits))

    def slowness(seconds):
        return 1.5 ** sum(seconds < jump for jump in jumps)

    device = replace(info, driver=str(uuid4()))
    assert tune(device, {"a": {str(cost): cost for cost in costs}}, slowness) == (["100"], True)


def test_a_wrong_variant_never_wins(info):
    assert tune(info, wrong={"only"}) == (["plainest"], True)
    assert tune(info, wrong={"fast", "good"}) == (["middling", "bad", "only"], True)
    assert tune(info) == (["middling", "bad", "only"], False)


def test_a_device_that_never_settles_is_not_measured_for_ever(info):
    assert tune(info, slowness=lambda seconds: 0.01**seconds) == (BEST, True)


def test_a_winner_that_is_no_longer_offered_is_replaced(info):
    tune(info)
    assert tune(info, {"a": {"slow": 9, "middling": 5}}) == (["middling"], True)
    assert tune(info, {"b": COSTS_NS["b"]}) == (["good"], False)


@pytest.mark.parametrize("change", [{"kind": "software"}, {"timestamp_bits": 0}], ids=str)
def test_a_device_that_cannot_be_timed_takes_the_first_variants(info, change):
    assert tune(replace(info, **change)) == (["slow", "good", "only"], False)


@pytest.mark.parametrize(
    "damage", [b"", b'{"a": "\'fa', b"\xff\xfe\x00", b"7", b"[1]", b'{"a": [], "b": null}'], ids=str
)
def test_a_damaged_cache_is_measured_again(info, damage):
    tune(info)
    (stored,) = cache_dir().glob("winners/*")
    stored.write_bytes(damage)
    assert tune(info) == (BEST, True)
    assert tune(info) == (BEST, False)


def test_a_cache_that_cannot_be_written_is_no_error(info):
    (cache_dir() / "winners").write_text("not a folder")
    assert tune(info) == (BEST, True)


def test_damaged_pipeline_and_bandwidth_caches_are_ignored(gpu):
    graph = RandomGraph()
    graph.output(graph.apply("softmax", graph.input("x", (5,))))
    for _ in range(2):
        with open_gpu(lambda _: replace(gpu.device.info, free_bytes=2**25)) as opened:
            compare(opened, graph, [(1, {"x": graph.normal(5)})], F16)
            assert opened.report().hardware.bandwidth_gbps > 0
        for stored in cache_dir().glob("*/*"):
            stored.write_bytes(stored.read_bytes()[:40] + b"\xff" * 99)


def test_measuring_in_real_steps_leaves_their_results_alone(wide_gpu):
    graph = RandomGraph()
    x = graph.apply("matmul", graph.input("x", ("tokens", 512)), graph.matrix("w", "f16", 16, 512))
    cache = graph.apply("kv_cache_write", x, graph.state("cache", 16))
    graph.output(graph.apply("flash_attn", x, cache, cache, head_dim=8))
    steps = [([run_of(1, at)], {"x": graph.normal(1, 512)}) for at in range(2)]
    for measures in (True, False):
        gpu = narrowed(wide_gpu)
        gpu.tuner = Tuner(gpu.device.info)
        compare(gpu, graph, steps, F16)
        assert bool(gpu.tuner.timings_ns) == measures
        assert all(len(timings) > 1 for timings in gpu.tuner.timings_ns.values())


def test_a_device_is_calibrated_on_its_fast_kernels(int8_gpu):
    """Were the tuner to reject them, the planner would get the speed of the plainest."""
    int8_gpu.tuner = Tuner(int8_gpu.device.info)
    int8_gpu.tuner.measures = True
    assert trio.run(calibrate, int8_gpu, None)
    (winners,) = cache_dir().glob("winners/*")
    assert "int8=True" in winners.read_text()


@pytest.mark.parametrize("broken", [1, slow(4)])
def test_a_fast_variant_that_skips_work_is_rejected(float_gpu, monkeypatch, broken):
    """Of the int8 variants, the first one or all four leave out most of their workgroups."""
    graph, steps = projection("gated", ["q8_0"], 600, 256, 1, norm=True)
    dispatches, planted = Matvec.dispatches, []

    def faulty(way, product, target):
        if way.int8 and way not in planted and len(planted) < broken:
            planted.append(way)
        for dispatch in dispatches(way, product, target):
            yield replace(dispatch, groups=(1, 1, 1)) if way in planted else dispatch

    monkeypatch.setattr(Matvec, "dispatches", faulty)
    gpu = narrowed(float_gpu, int8_dot=True)
    gpu.tuner = Tuner(gpu.device.info)
    gpu.tuner.measures = True
    (job,) = compare(gpu, graph, steps, F16)
    (timings,) = gpu.tuner.timings_ns.values()
    assert repr(planted[0]) in timings
    assert job.dispatches[-1].kernel == f"matvec_{'int8' if broken == 1 else 'float'}.gated"
