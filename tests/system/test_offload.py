"""A model that is larger than its worker's memory, against transformers."""

import pytest

import lahar
from lahar import LaharError, Model, StepTimed
from lahar.scheduler.reports.measurements import Measurements
from lahar.scheduler.reports.report import measure
from support import reference
from support.families import family_folder

MAX_MEMORY = "9MB"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"num_experts": 32, "moe_intermediate_size": 192, "num_hidden_layers": 4}
    return family_folder(tmp_path_factory.mktemp("large"), "qwen3_moe", **sizes)


def test_it_runs_from_host_memory_for_one_stream_for_several_and_with_guesses(folder):
    model, events, measurements = Model(folder), [], Measurements()
    prompts = [reference.random_prompt(14, seed) for seed in range(2)]
    room = {"context": 32, "sequences": 2, "step_tokens": 16, "on_timing": events.append}
    with (
        lahar.local_cluster(1, max_memory=MAX_MEMORY) as address,
        lahar.connect(address) as client,
        client.load(model.graph, weights=model.weights, **room) as program,
    ):
        offloaded = program.stages[0].offloaded
        first = list(program.generate(prompts[0], max_tokens=12, speculate=False))
        begun = [program.generate(each, max_tokens=12, prediction=first) for each in prompts]
        for prompt, answer in zip([prompts[0], *prompts], [first, *map(list, begun)], strict=True):
            rows = reference.logits(folder, prompt + answer[:-1])[-12:]
            assert (rows.max(1) - rows[range(12), answer]).max() < reference.LOGIT_TOLERANCE
    assert 0 < offloaded.cached_share < 0.8
    for event in events:
        measurements.add(event)
    fetches = measure(model.graph, measurements).phases["decode"].fetches
    assert min(fetches.expert_hits, fetches.expert_misses, fetches.ns_per_step) > 0
    assert any(event.sequences == 2 for event in events if isinstance(event, StepTimed))


def test_without_host_memory_it_is_refused(folder):
    model = Model(folder)
    with (
        lahar.local_cluster(1, max_memory=MAX_MEMORY, max_host_memory=0) as address,
        lahar.connect(address) as client,
        pytest.raises(LaharError, match="does not fit in memory"),
    ):
        client.load(model.graph, weights=model.weights, context=32)
