"""What a stage's error costs its worker, when it comes together with a cancellation."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import trio

from lahar.protocol import messages as m
from lahar.protocol.errors import DeviceError, sole_error
from lahar.worker.peers import LinkError, Peers
from lahar.worker.service import _Membership


def reports_after(error, is_only_dropped):
    """The stage has a link to watch, and meets `error` as it is being ended."""
    reports = []

    async def run_stage(*, running):
        running.set()
        try:
            await trio.sleep_forever()
        finally:
            raise error

    async def run(peers):
        membership = _Membership(Mock(), None, None, Mock(send=reports.append), peers)
        running, scope = trio.Event(), trio.CancelScope()
        stage = Mock(addresses=set(peers.addresses()), run=lambda: run_stage(running=running))
        membership._stages[1, 0] = stage, scope
        spec = SimpleNamespace(epoch=1, stage=0)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(membership._run_stage, spec, Mock(), stage, scope)
            await running.wait()
            (scope if is_only_dropped else nursery.cancel_scope).cancel()

    with Peers(["tcp://127.0.0.1:0"], Mock()) as peers, sole_error():
        trio.run(run, peers)
    return [type(report) for report in reports]


@pytest.mark.parametrize("is_only_dropped", [True, False])
def test_only_a_lost_device_ends_the_worker(is_only_dropped):
    assert reports_after(LinkError("tcp://127.0.0.1:1"), is_only_dropped) == [m.LinkBroken]
    assert reports_after(MemoryError(), is_only_dropped) == [m.StageFailed]
    with pytest.raises(DeviceError):
        reports_after(DeviceError("the device was lost"), is_only_dropped)
