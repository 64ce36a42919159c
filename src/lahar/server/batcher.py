"""Gathers the texts of all requests for one embedding model or reranker into shared steps."""

from collections import deque
from collections.abc import Sequence
from itertools import islice

import numpy as np
import trio

from lahar.models.embedding import batches
from lahar.models.embedding.batches import Text
from lahar.models.embedding.recipe import Recipe
from lahar.protocol.errors import LaharError
from lahar.protocol.values import Array
from lahar.server.engine import Engine
from lahar.server.errors import ApiError

# Enough to keep a pipeline of two stages busy while the next step is put together.
_STEPS_IN_FLIGHT = 3


class _Job:
    def __init__(self, texts: Sequence[Text]) -> None:
        self.texts = texts
        self.waiting = sorted(range(len(texts)), key=lambda at: len(texts[at].ids))
        """The longest goes first, so that a step's texts are alike and need little padding."""
        self.rows: dict[int, Array] = {}
        self.error: Exception | None = None
        self.ended = trio.Event()


class Batcher:
    def __init__(self, engine: Engine, recipe: Recipe) -> None:
        self._engine, self._recipe = engine, recipe
        self._jobs: deque[_Job] = deque()
        """Those with texts that wait. They take turns to begin a step."""
        self._idle = trio.lowlevel.ParkingLot()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            for _ in range(_STEPS_IN_FLIGHT):
                nursery.start_soon(self._take_steps)

    async def results(self, texts: Sequence[Text]) -> Array:
        """A row for each text: its vector, or its score."""
        self._jobs.append(job := _Job(texts))
        self._idle.unpark_all()
        try:
            await job.ended.wait()
        finally:
            if job in self._jobs:
                self._jobs.remove(job)
        if job.error:
            raise job.error
        if not np.isfinite(rows := np.stack([job.rows[at] for at in range(len(texts))])).all():
            raise LaharError("the model gave NaN or infinity; its weights may be damaged")
        return batches.finished(self._recipe, rows)

    async def _take_steps(self) -> None:
        while True:
            while not self._jobs:
                await self._idle.park()
            taken = self._take()
            step = batches.step_for(self._recipe, [job.texts[at] for job, at in taken])
            try:
                program = await self._engine.program()
                (rows,) = (await program.step(step.inputs, lengths=step.lengths)).values()
            except (LaharError, ApiError) as error:
                for job, _ in taken:
                    job.error = error
                    job.ended.set()
                continue
            for (job, at), row in zip(taken, rows, strict=False):
                job.rows[at] = row
                if len(job.rows) == len(job.texts):
                    job.ended.set()

    def _take(self) -> list[tuple[_Job, int]]:
        taken: list[tuple[_Job, int]] = []
        lengths: list[int] = []
        for job in list(islice(self._jobs, batches.MAX_TEXTS)):
            while job.waiting:
                length = len(job.texts[job.waiting[-1]].ids)
                if not batches.fit(self._recipe, [*lengths, length]):
                    break
                lengths.append(length)
                taken.append((job, job.waiting.pop()))
            if taken[-1][0] is job:
                self._jobs.remove(job)
                self._jobs.extend([job] if job.waiting else [])
        return taken
