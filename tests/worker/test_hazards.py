"""The arena and the barriers, which decide what may share memory and what may overlap in time."""

import os
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lahar.worker.kernels.arena import lay_out
from lahar.worker.kernels.dispatch import Temp
from lahar.worker.vulkan import recording
from lahar.worker.vulkan.commands import Copy, barriers_before
from lahar.worker.vulkan.memory import Allocation, Home, Region
from lahar.worker.vulkan.recording import elapsed_ticks
from support.gpu import F32, RandomGraph, compare, run_steps

ALIGNMENT = 16
ALLOCATIONS = [Allocation(None, None, 64, Home.DEVICE, None) for _ in range(2)]

regions = st.builds(Region, st.sampled_from(ALLOCATIONS), st.integers(0, 40), st.integers(1, 8))
copies = st.builds(Copy, regions, regions, st.sampled_from([False] * 7 + [True]))


@st.composite
def programs(draw):
    temps = st.sampled_from(draw(st.lists(st.builds(Temp, st.integers(1, 70)), min_size=1)))
    uses = draw(st.lists(st.lists(temps, max_size=4), max_size=20))
    return uses, draw(st.lists(temps, unique=True)), draw(st.lists(temps, unique=True))


@settings(derandomize=True, deadline=None)
@given(programs())
def test_temporaries_that_are_alive_together_never_overlap(program):
    uses, inputs, outputs = program
    offsets = lay_out(uses, inputs, outputs, ALIGNMENT)
    moments = [inputs, *uses, outputs]

    def life(temp):
        seen = [at for at, temps in enumerate(moments) if temp in temps]
        return set(range(seen[0], seen[-1] + 1))

    assert offsets.keys() == {temp for temps in moments[:-1] for temp in temps}
    assert all(offset % ALIGNMENT == 0 for offset in offsets.values())
    for a, b in combinations(offsets, 2):
        if life(a) & life(b):
            assert offsets[a] + a.size <= offsets[b] or offsets[b] + b.size <= offsets[a]
    assert all(offsets[temp] < sum(t.size + ALIGNMENT for t in inputs) for temp in inputs)


def test_a_chain_needs_room_for_two():
    chain = [Temp(ALIGNMENT) for _ in range(50)]
    offsets = lay_out([chain[i : i + 2] for i in range(49)], chain[:1], chain[-1:], ALIGNMENT)
    assert set(offsets.values()) == {0, ALIGNMENT}


@settings(derandomize=True, deadline=None)
@given(st.lists(copies, max_size=25))
def test_a_barrier_comes_exactly_where_work_conflicts(commands):
    def touched(region):
        return {(id(region.allocation), region.offset + i) for i in range(region.size)}

    read, written = set(), set()
    for command, waits in zip(commands, barriers_before(commands), strict=True):
        reads, writes = touched(command.source), touched(command.target)
        assert waits == bool(command.waits or written & (reads | writes) or read & writes)
        if waits:
            read, written = set(), set()
        read |= reads
        written |= writes


@settings(derandomize=True, deadline=None)
@given(st.data())
def test_timestamps_may_wrap_or_be_slightly_out_of_order(data):
    bits = data.draw(st.sampled_from([36, 64]))
    before, elapsed = data.draw(st.integers(0, 2**bits - 1)), data.draw(st.integers(-99, 2**34))
    assert elapsed_ticks(before, (before + elapsed) % 2**bits, bits) == max(elapsed, 0)


def test_random_graphs_give_numpys_results(gpu):
    ops = {"add": 2, "sigmoid_mul": 2, "softmax": 1, "copy": 1, "matmul": 1, "rms_norm_mul": 1}
    for seed in range(20):
        graph = RandomGraph(seed)
        rng, made = graph.rng, [graph.input("x", ("tokens", 24)).name]
        gain, matrix = graph.gain("gain", 24), graph.matrix("w", "f32", 24, 24)
        for op in rng.choice(list(ops), 14).tolist():
            operands = [made[-min(len(made), back)] for back in rng.geometric(0.5, ops[op])]
            operands += {"matmul": [matrix], "rms_norm_mul": [gain]}.get(op, [])
            domain = "gpu_transfer" if op == "copy" else "gpu_compute"
            domain = "cpu_host" if rng.random() < 0.1 else domain
            made.append(graph.apply(op, *operands, domain=domain).name)
        for name in [made[-1], *rng.choice(made[1:], 3).tolist()]:
            graph.output(name)
        compare(gpu, graph, [(2, {"x": graph.normal(2, 24)})], F32)


def test_validation_catches_a_missing_barrier_between_dispatches(gpu, validation_log, monkeypatch):
    graph = RandomGraph()
    graph.output(graph.apply("softmax", graph.apply("softmax", graph.input("x", (8,)))))
    steps = [(1, {"x": np.ones(8, np.float32)})]
    run_steps(gpu, graph, steps)
    assert validation_log.take() == ""

    def all_but_the_second_dispatch(commands):
        return [index != 2 and waits for index, waits in enumerate(barriers_before(commands))]

    monkeypatch.setattr(recording, "barriers_before", all_but_the_second_dispatch)
    run_steps(gpu, graph, steps)
    assert "SYNC-HAZARD-READ-AFTER-WRITE" in validation_log.take().replace("_", "-")


_LEAKY_TEST = """
import subprocess, sys

LEAK = '''
from lahar.worker.vulkan.device import Device
from lahar.worker.vulkan.info import choose_device
from lahar.worker.vulkan.instance import Instance
from lahar.worker.vulkan.memory import Home
with Instance() as instance, Device(instance, choose_device(instance.devices(), "auto")) as device:
    device.memory.allocate(64, Home.DEVICE)
'''

def test_leaky():
    assert subprocess.check_output([sys.executable, "-c", LEAK]) == b""

def test_innocent():
    pass
"""


def test_a_message_from_a_child_process_fails_its_test(validation_log, tmp_path):
    (tmp_path / "test_leaky.py").write_text(_LEAKY_TEST)
    paths = [str(Path(__file__).parents[1]), *sys.path]
    report = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "support.validation"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    ).stdout
    assert "VUID-vkDestroyDevice" in report
    assert "1 failed, 1 passed" in report
