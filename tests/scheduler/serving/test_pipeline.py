"""How many steps are in flight, and the order in which they finish."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lahar import Model
from lahar.protocol import messages as m
from lahar.protocol.steps import Run
from lahar.protocol.timing import StageSpan
from lahar.scheduler.planning.memory import Demand
from lahar.scheduler.planning.placement import spread
from lahar.scheduler.serving.pipeline import Pipeline
from support.models import tiny_checkpoint
from support.workers import fleet, offer

TIMES = dict.fromkeys(("received_ns", "started_ns", "submitted_ns", "finished_ns", "host_ns"), 0)


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    graph = Model(tiny_checkpoint(tmp_path_factory.mktemp("model"))).graph

    def on_two_devices(phase, gbps=100):
        workers = fleet([offer("a"), offer("b")], gbps=gbps)
        pipeline = Pipeline(0, spread(graph, Demand(64, 1, 4), workers), lambda _: None)
        while pipeline.has_room:
            pipeline.issue(phase, [Run(position=0, count=1)], {}, [])
        return pipeline

    return on_two_devices


@pytest.mark.parametrize(
    ("phase", "gbps", "steps"), [("prefill", 100, 4), ("prefill", 0.01, 5), ("decode", 0.01, 4)]
)
def test_a_slow_link_holds_one_more_step_of_a_prompt(filled, phase, gbps, steps):
    assert filled(phase, gbps).next_step == steps


@given(st.permutations([*product(range(4), range(2))]))
def test_steps_finish_in_order_however_their_reports_arrive(filled, reports):
    pipeline, finished = filled("decode"), []
    for count, (step, stage) in enumerate(reports, 1):
        span = StageSpan(stage=stage, worker="w", gpu_ns=None, **TIMES)
        done = m.StageDone(epoch=0, stage=stage, step=step, outputs={}, span=span)
        finished += [issued.step for issued in pipeline.stage_done(done)]
        first_incomplete = min((step for step, _ in reports[count:]), default=4)
        assert finished == list(range(first_incomplete))
