import pytest
import trio

from lahar.protocol import wakefulness
from lahar.protocol.wakefulness import QUICK_S, stay_awake


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now_s = 0.0

        def perf_counter(self):
            return self.now_s

    monkeypatch.setattr(wakefulness, "time", clock := Clock())
    monkeypatch.setattr(wakefulness, "_has_spare_cores", True)
    return clock


async def pollers():
    for _ in range(3):
        await trio.lowlevel.checkpoint()
    nurseries = trio.lowlevel.current_root_task().child_nurseries
    return sum("Polling" in task.name for each in nurseries for task in each.child_tasks)


async def test_only_calls_in_quick_succession_keep_the_loop_awake(clock):
    for gap, expected in [(0, 0), (1.5, 0), (0.5, 1), (0.9, 1), (1.5, 1)]:
        clock.now_s += gap * QUICK_S
        stay_awake()
        assert await pollers() == expected
    clock.now_s += 1.1 * QUICK_S
    assert await pollers() == 0


async def test_a_small_machine_never_polls(clock, monkeypatch):
    monkeypatch.setattr(wakefulness, "_has_spare_cores", False)
    stay_awake()
    stay_awake()
    assert await pollers() == 0
