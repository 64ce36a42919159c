"""Runs graphs on an `Executor`, with no scheduler and no sockets, and compares with NumPy."""

import copy
import hashlib
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, product

import gguf
import numpy as np
import pytest
import trio

from lahar.protocol.graph import BufferKind, Graph, TensorType
from lahar.protocol.steps import Limits, Run, pages_for
from lahar.worker.checks.weights import random_weights
from lahar.worker.executor import Executor
from lahar.worker.steps import StageStep

LIMITS = Limits(context=1024, kv_pages=32, recurrent_slots=8, step_tokens=512, step_rows=16)
MATRIX_TYPES = [type for type in TensorType if type is not TensorType.I32]

# The error allowed, as a share of the largest value in its row.
F32 = 2e-5
F16 = 2e-3
"""For arithmetic with f16 operands, and for sin and cos, which Vulkan bounds no better."""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def diagonal(*axes):
    """Every combination, of which just enough are quick to use each value of each axis.

    On lavapipe a test's time goes to compiling, and each combination has pipelines of its own.
    """
    quick = {tuple(i % len(axis) for axis in axes) for i in range(max(map(len, axes)))}
    return [
        pytest.param(
            *(axis[i] for axis, i in zip(axes, picks, strict=True)),
            marks=() if picks in quick else pytest.mark.slow,
        )
        for picks in product(*(range(len(axis)) for axis in axes))
    ]


class Forced:
    """A tuner that takes the `number`-th variant of every problem, and notes what was offered."""

    def __init__(self, number=0):
        self.number = number
        self.offered = {}

    def known(self, lower):
        return lower(self._choose), True

    def plan(self, lower, trials):
        return lower(self._choose)

    def _choose(self, problem, variants):
        self.offered[problem] = variants
        return variants[self.number % len(variants)]


def narrowed(gpu, variant=0, **changes):
    """The same open device, with its compiled pipelines, described differently to lowering."""
    other = copy.copy(gpu)
    other.device = copy.copy(gpu.device)
    other.device.info = replace(gpu.device.info, **changes)
    other.tuner = Forced(variant)
    return other


def each_variant(gpu):
    """Yields devices to run one graph on, until every variant that lowering offers has run."""
    for number in count():
        forced = narrowed(gpu, number)
        yield forced
        if number + 1 >= max(map(len, forced.tuner.offered.values()), default=0):
            return


class RandomGraph(Graph):
    """A graph that makes up its own weights."""

    def __init__(self, seed=0):
        super().__init__()
        self.rng = np.random.default_rng(seed)
        self.stored = {}

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def gain(self, name, width):
        return self.weight(name, self.rng.uniform(0.5, 1.5, width))

    def frequencies(self, name, head_dim):
        return self.weight(name, 10000.0 ** -np.linspace(0, 1, head_dim // 2, endpoint=False))

    def matrix(self, name, type, rows, columns, spread=1.0, experts=None):
        """Its products with normal values have about this spread."""
        type, spread = TensorType(type), spread / columns**0.5
        shape = (experts, rows, columns) if experts else (rows, columns)
        data = random_weights(self.rng, type, shape, spread)
        return self.store(name, type, shape, data)

    def store(self, name, type, shape, data):
        digest = hashlib.sha256(data.tobytes()).hexdigest()
        self.stored[digest] = data.tobytes()
        return self.stored_weight(name, shape, type, digest)

    def values_of(self, weight):
        data = np.frombuffer(self.stored[weight.sha256], np.uint8)
        return gguf.dequantize(data, _ggml(weight.type)).reshape(weight.shape)

    def int8_exact(self, rows, columns):
        """Values that lose nothing when each block of 32 is rounded to int8."""
        steps = self.rng.integers(-126, 127, (rows * columns // 32, 32))
        peaks = self.rng.choice([-127, 127], len(steps))
        steps[np.arange(len(steps)), self.rng.integers(0, 32, len(steps))] = peaks
        scales = self.rng.uniform(0.005, 0.02, (len(steps), 1))
        return (steps * scales).astype(np.float32).reshape(rows, columns)


def _ggml(type):
    return gguf.GGMLQuantizationType[type.name]


class Loaded:
    def __init__(self, executor, graph):
        self.executor = executor
        self.outputs = [b.name for b in graph.buffers.values() if b.kind is BufferKind.OUTPUT]
        self._steps = count()

    def job(self, runs, inputs, timed=True):
        return StageStep(next(self._steps), runs, dict(inputs), frozenset(self.outputs), timed)

    def step(self, runs, inputs, timed=True):
        """The finished job."""
        job = self.job(runs, inputs, timed)

        async def run():
            finish = await self.executor.launch(job)
            await finish()

        trio.run(run)
        return job


@contextmanager
def load(gpu, graph, stored=None, limits=LIMITS, offload=None):
    """`stored` holds the bytes of the weights that are not inline, by sha256."""
    graph.validate()
    stored = stored or getattr(graph, "stored", {})
    with Executor(gpu, graph.nodes, graph.buffers, limits, offload) as executor:
        executor.load(
            {w.name: graph.inline_weights.get(w.name) or stored[w.sha256] for w in executor.weights}
        )
        yield Loaded(executor, graph)


def run_of(count, position=0, pages=range(LIMITS.kv_pages), **fields):
    """A run that uses as many of `pages` as it needs."""
    needed = tuple(pages)[: pages_for(position + count)]
    return Run(position=position, count=count, pages=needed, **fields)


def run_steps(gpu, graph, steps, stored=None, limits=LIMITS):
    """The finished jobs. Each step is its runs, or a token count, and its inputs."""
    with load(gpu, graph, stored, limits) as loaded:
        return [
            loaded.step([run_of(runs)] if isinstance(runs, int) else runs, inputs)
            for runs, inputs in steps
        ]


def assert_close(actual, expected, tolerance, subject=""):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), subject
    if expected.dtype.kind == "i" or not tolerance or not expected.size:
        np.testing.assert_array_equal(actual, expected, subject)
        return
    peaks = np.abs(expected).max(-1, keepdims=True).clip(1e-30)
    error = (np.abs(actual - expected) / peaks).max()
    assert error <= tolerance, f"{subject} is off by {error:.2g} of its row's peak"


def assert_same_outputs(jobs, expected_jobs, tolerance, names=None, subject=""):
    for job, expected in zip(jobs, expected_jobs, strict=True):
        for name in names or expected.wanted:
            where = f"{subject} step {job.number}: {name!r}"
            assert_close(job.values[name], expected.values[name], tolerance, where)


def compare(gpu, graph, steps, tolerance, stored=None, limits=LIMITS, names=None):
    """Checks the outputs against NumPy's, and returns the GPU's jobs."""
    jobs = run_steps(gpu, graph, steps, stored, limits)
    assert_same_outputs(jobs, run_steps(None, graph, steps, stored, limits), tolerance, names)
    return jobs


def compare_variants(gpu, graph, steps, tolerance, limits=LIMITS):
    """Like `compare`, for each variant in turn. Returns the jobs of the last."""
    expected = run_steps(None, graph, steps, limits=limits)
    for forced in each_variant(gpu):
        jobs = run_steps(forced, graph, steps, limits=limits)
        number, offered = forced.tuner.number, forced.tuner.offered
        chosen = {problem: found[number % len(found)] for problem, found in offered.items()}
        assert_same_outputs(jobs, expected, tolerance, subject=str(chosen))
    return jobs


def groups_of(graph, job):
    """The names of the nodes that ran together, in order."""
    groups = dict.fromkeys(dispatch.nodes for dispatch in job.dispatches)
    return [[graph.nodes[id].name for id in ids] for ids in groups]
