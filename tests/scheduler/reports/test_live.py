from collections import Counter

import trio

from lahar.protocol.graph import Graph
from lahar.scheduler.reports.live import Live
from support.timings import Simulation, Worker


async def test_a_snapshot_of_a_large_graph_gives_way_to_the_scheduler(monkeypatch):
    simulation = Simulation([Worker("a", layers=280), Worker("b", layers=40)], steps=12)
    live, turns, costed, cost = Live(lambda: 1), 0, Counter(), Graph.cost

    def counting(*arguments):
        costed[turns] += 1
        return cost(*arguments)

    async def schedule():
        nonlocal turns
        while True:
            turns += 1
            await trio.lowlevel.checkpoint()

    monkeypatch.setattr(Graph, "cost", counting)
    for event in simulation.events:
        live.add(event)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(schedule)
        snapshot = await live.snapshot(lambda: simulation.graph)
        nursery.cancel_scope.cancel()
    assert snapshot["findings"][0]["kind"] == "lopsided_split"
    assert costed.total() == 320
    assert max(costed.values()) <= 64
