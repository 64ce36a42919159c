"""Keeps a trio loop from sleeping between messages that come in quick succession.

A mask passes through four processes for every token, and waking each takes longer than its work.
"""

import math
import time
from dataclasses import dataclass

import trio

from lahar.protocol.system import usable_cores

QUICK_S = 0.006
"""Steps that take longer hide the waking, so polling would only waste a core."""
_FEWEST_CORES = 8


@dataclass
class _Polling:
    until_s: float = -math.inf
    has_task: bool = False

    async def run(self) -> None:
        while time.perf_counter() < self.until_s:
            await trio.lowlevel.checkpoint()
        self.has_task = False


_polling = trio.lowlevel.RunVar[_Polling]("polling")
_has_spare_cores = usable_cores() >= _FEWEST_CORES


def stay_awake() -> None:
    """If the last call was within `QUICK_S`, the loop polls for that long."""
    if not _has_spare_cores:
        return
    _polling.set(polling := _polling.get(_Polling()))
    now_s = time.perf_counter()
    if now_s < polling.until_s and not polling.has_task:
        polling.has_task = True
        trio.lowlevel.spawn_system_task(polling.run)
    polling.until_s = now_s + QUICK_S
