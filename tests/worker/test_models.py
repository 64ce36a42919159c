"""Whole models, against the NumPy path and against transformers."""

from itertools import chain

import numpy as np
import pytest
import torch
import transformers
import trio

from lahar.models import Model
from lahar.protocol.steps import MAX_STEPS_IN_FLIGHT, Sampling, feed_index
from lahar.worker.gpu.backend import open_gpu
from lahar.worker.kernels import plan
from lahar.worker.kernels.tuning import Tuner
from lahar.worker.vulkan.device import Device
from support.gpu import (
    F16,
    F32,
    LIMITS,
    RandomGraph,
    assert_close,
    assert_same_outputs,
    compare,
    groups_of,
    load,
    narrowed,
    run_of,
    run_steps,
)
from support.models import tiny_checkpoint, tiny_gguf
from support.projections import projection

TOKENS = np.random.default_rng(0).integers(0, 272, 200, np.int32)
A, B = (9, 0, 4), (2, 30)
# Rounding every activation to int8 costs about 0.5% in each projection.
INT8 = 0.04


def ids(*tokens):
    return {"tokens": np.hstack(tokens).astype(np.int32)}


PREFILL_THEN_DECODE = [
    ([run_of(70, 0, A, sampled=1)], ids(TOKENS[:70])),
    ([run_of(1, 70, A, sampled=1)], ids(TOKENS[70])),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), dtype="F16")


@pytest.fixture(scope="module")
def model(folder):
    return Model(folder)


def compare_logits(gpu, model, steps, tolerance):
    return compare(gpu, model.graph, steps, tolerance, model.weights, names=["logits"])


def test_a_step_that_samples_nothing_only_caches_the_last_layers_keys_and_values(gpu, model):
    steps = [([run_of(70, 0, A)], ids(TOKENS[:70])), PREFILL_THEN_DECODE[1]]
    unsampled, _ = compare_logits(narrowed(gpu, int8_dot=False), model, steps, F16)
    last = max(node.layer_index or 0 for node in model.graph.nodes)
    ran = [*chain(*groups_of(model.graph, unsampled))]
    assert f"blk.{last}.v_write" in ran
    assert f"blk.{last - 1}.down" in ran
    assert not {f"blk.{last}.attn", f"blk.{last}.down"} & {*ran}


@pytest.mark.parametrize(("sampled", "is_hoisted"), [(1, True), (3, True), (5, False)])
def test_a_prompts_last_feed_forward_block_takes_only_the_sampled_tokens(
    gpu, model, sampled, is_hoisted
):
    steps = [([run_of(21, 0, A, sampled=sampled), run_of(9, 0, B, sampled=1)], ids(TOKENS[:30]))]
    (job,) = compare_logits(narrowed(gpu, int8_dot=False), model, steps, F16)
    nodes = [model.graph.nodes[id] for d in job.dispatches if d.sampled_only for id in d.nodes]
    assert {node.layer_index for node in nodes} == ({model.layers - 1} if is_hoisted else set())
    assert any(node.name.endswith(".down") for node in nodes) == is_hoisted


def test_a_step_that_selects_its_rows_early_can_be_tuned(float_gpu, model, tmp_path, monkeypatch):
    monkeypatch.setenv("LAHAR_CACHE", str(tmp_path))
    float_gpu.tuner = Tuner(float_gpu.device.info)
    float_gpu.tuner.measures = True
    (job,) = compare_logits(float_gpu, model, PREFILL_THEN_DECODE[:1], F16)
    assert any(dispatch.sampled_only for dispatch in job.dispatches)
    assert float_gpu.tuner.timings_ns


@pytest.mark.parametrize("obstacle", [None, "output", "reader", "dependency", "name"])
def test_rows_are_selected_early_only_if_nothing_needs_the_others(float_gpu, obstacle):
    graph = RandomGraph()
    x = graph.apply("copy", graph.input("x", ("tokens", 32)), name="source")
    inner = graph.apply("matmul", x, graph.matrix("w", "f32", 32, 32), name="inner")
    y = graph.apply("add", graph.apply("mul", inner, graph.gain("gain", 32)), x)
    graph.output(graph.apply("select_rows", y))
    if obstacle == "output":
        graph.output(inner)
    elif obstacle:
        name = "inner (sampled)" if obstacle == "name" else None
        graph.output(graph.apply("copy", inner if obstacle == "reader" else x, name=name))
    if obstacle == "dependency":
        graph.add_dependency(graph.nodes[-1].id, graph.nodes[1].id)
    step = [run_of(20, sampled=2)], {"x": graph.normal(20, 32)}
    (job,) = compare(float_gpu, graph, [step], F32)
    assert any(dispatch.sampled_only for dispatch in job.dispatches) == (obstacle is None)


def test_the_gpu_gives_the_logits_of_transformers(gpu, folder, model):
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = reference(torch.tensor(TOKENS[None, :71]).long()).logits[0].detach().numpy()
    steps = [([run_of(70, 0, A, sampled=16)], ids(TOKENS[:70])), PREFILL_THEN_DECODE[1]]
    jobs = run_steps(gpu, model.graph, steps, model.weights)
    logits = np.concatenate([job.values["logits"] for job in jobs])
    assert_close(logits, expected[-17:], F16)
    sampled = np.concatenate([job.values["next_token"] for job in jobs])
    assert sampled.tolist() == logits.argmax(-1).tolist()


def test_prefill_and_decode_mix_over_scattered_pages(gpu, model):
    steps = [
        ([run_of(70, 0, A)], ids(TOKENS[:70])),
        ([run_of(1, 70, A, sampled=1), run_of(65, 0, B)], ids(TOKENS[70:136])),
        ([run_of(1, 65, B, sampled=1), run_of(69, 71, A, sampled=1)], ids(TOKENS[:70])),
        ([run_of(1, 140, A, sampled=1)], ids(7)),
    ]
    jobs = compare_logits(gpu, model, steps, F16)
    assert jobs[0].values["next_token"].shape == (0,)


@pytest.mark.slow
def test_a_quantised_model(gpu, tmp_path):
    model = Model(tiny_gguf(tmp_path / "model.gguf"))
    steps = [([run_of(2, sampled=1)], ids(5, 400)), ([run_of(1, 2, sampled=1)], ids(77))]
    compare_logits(narrowed(gpu, int8_dot=False), model, steps[:1], F16)
    compare_logits(narrowed(gpu, int8_dot=True), model, steps, INT8)


def test_a_layer_of_decode_is_a_few_dispatches(gpu, model):
    job = run_steps(gpu, model.graph, PREFILL_THEN_DECODE, model.weights)[1]
    assert len(job.dispatches) <= 6 * model.layers + 4
    covered = {id for dispatch in job.dispatches for id in dispatch.nodes}
    assert covered == {node.id for node in model.graph.nodes}
    assert len(job.dispatch_ns) == len(job.dispatches)
    assert 0 < sum(job.dispatch_ns) <= job.gpu_ns


def test_a_device_opened_without_any_optional_feature(gpu, model):
    lesser = narrowed(gpu, tile=0, int8_dot=False, timestamp_bits=0, pins_subgroups=False)
    with open_gpu(lambda _: lesser.device.info) as opened:
        (job,) = compare_logits(opened, model, [([run_of(1, sampled=1)], ids(9))], F16)
        assert opened.bandwidth_gbps > 0
        assert opened.device.memory.used_bytes == 0
    assert (job.gpu_ns, job.dispatch_ns) == (None, [])


def test_a_binding_limit_below_a_tensors_size_changes_no_logit(gpu, tmp_path):
    model = Model(tiny_checkpoint(tmp_path, dtype="F16", vocab_size=1001, tie_word_embeddings=True))
    limits = LIMITS.model_copy(update={"kv_pages": 1})
    steps = [([run_of(1, at, sampled=1)], ids(token)) for at, token in enumerate([1000, 0, 128])]
    whole, sliced = (
        run_steps(device, model.graph, steps, model.weights, limits)
        for device in (gpu, narrowed(gpu, max_binding_bytes=2**14))
    )
    assert len(sliced[0].dispatches) > len(whole[0].dispatches) + 14
    assert_same_outputs(sliced, whole, F32)


def test_a_long_prefill_is_cut_into_short_submissions(gpu, model, monkeypatch):
    submit, submissions = Device.submit, []
    monkeypatch.setattr(Device, "submit", lambda *args: submissions.append(submit(*args)))

    def prefill_and_decode(device):
        with load(device, model.graph, model.weights) as loaded:
            for step in PREFILL_THEN_DECODE:
                loaded.step(*step)
                submissions.clear()
                yield loaded.step(*step), len(submissions)

    slow = narrowed(gpu)
    slow.bandwidth_gbps = 1e-3 / plan.SUBMISSION_SECONDS
    (whole, one), _ = prefill_and_decode(gpu)
    (cut, several), (_, for_decode) = prefill_and_decode(slow)
    assert one == for_decode == 1
    assert several > 4
    assert_same_outputs([cut], [whole], 0)
    assert len(cut.dispatch_ns) == len(whole.dispatch_ns)


def test_one_long_dispatch_is_cut_too(gpu, monkeypatch):
    graph, steps = projection("plain", ["f32"], 512, 64, 32)
    (whole,) = run_steps(gpu, graph, steps)
    slow, submit, submissions = narrowed(gpu), Device.submit, []
    slow.bandwidth_gbps = 3e-5 / plan.SUBMISSION_SECONDS
    with load(slow, graph) as loaded:
        monkeypatch.setattr(Device, "submit", lambda *args: submissions.append(submit(*args)))
        cut = loaded.step(*steps[0])
    assert (len(cut.dispatches), len(submissions)) == (1, 9)
    assert_same_outputs([cut], [whole], 0)


def test_steps_in_flight_take_tokens_that_the_host_has_not_seen(gpu, model):
    how, steps = Sampling(temperature=1.5, seed=3), 2 * MAX_STEPS_IN_FLIGHT + 3

    def runs(position):
        """The two sequences swap rows at every step."""
        both = [run_of(1, position, pages, sampled=1, sampling=how) for pages in (A, B)]
        return both[:: (-1) ** position]

    with load(gpu, model.graph, model.weights) as loaded:
        waited = [loaded.step(runs(0), ids(5, 6))]
        for position in range(1, steps):
            waited.append(loaded.step(runs(position), ids(waited[-1].values["next_token"][::-1])))

    async def run_ahead(loaded, jobs):
        finishes = []
        for job in jobs:
            finishes.append(await loaded.executor.launch(job))
            if len(finishes) == 3:
                await finishes.pop(0)()
        for finish in finishes:
            await finish()

    with load(gpu, model.graph, model.weights) as loaded:
        assert loaded.executor.feeds_itself
        ahead = [loaded.job(runs(0), ids(5, 6), timed=False)]
        for position in range(1, steps):
            names = [~feed_index(position - 1, row, LIMITS) for row in (1, 0)]
            ahead.append(loaded.job(runs(position), ids(names), timed=position % 5 == 0))
        trio.run(run_ahead, loaded, ahead)
    assert_same_outputs(ahead, waited, 0)
    assert len({job.values["next_token"][0] for job in ahead}) > 10
