"""Runs graphs on an `Executor`, with no scheduler and no sockets."""

from contextlib import contextmanager
from itertools import count

import numpy as np
import trio

from lahar.protocol.graph import BufferKind
from lahar.protocol.steps import Limits
from lahar.worker.executor import Executor
from lahar.worker.jobs import Job

LIMITS = Limits(context=1024, kv_pages=32, step_tokens=512, step_rows=16)


class Loaded:
    def __init__(self, executor, graph):
        self.executor = executor
        self._outputs = [b.name for b in graph.buffers.values() if b.kind is BufferKind.OUTPUT]
        self._steps = count()

    def job(self, runs, inputs, timed=True):
        return Job(next(self._steps), runs, dict(inputs), frozenset(self._outputs), timed)

    def step(self, runs, inputs, timed=True):
        """The finished job."""
        job = self.job(runs, inputs, timed)

        async def run():
            finish = await self.executor.launch(job)
            await finish()

        trio.run(run)
        return job


@contextmanager
def load(gpu, graph, stored=None, limits=LIMITS):
    """`stored` holds the bytes of the weights that are not inline, by sha256."""
    graph.validate()
    with Executor(gpu, graph.nodes, graph.buffers, limits) as executor:
        for weight, offset, size in executor.pieces():
            data = graph.inline_weights.get(weight.name) or stored[weight.sha256]
            executor.write(weight, offset, np.frombuffer(data, np.uint8, size, offset))
        executor.finish_loading()
        yield Loaded(executor, graph)
