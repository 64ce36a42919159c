"""Workers as the scheduler knows them."""

from lahar import HardwareInfo
from lahar.protocol.messages import DeviceReport, Register


def offer(name, free_bytes=2**30, *, uuid=None, max_memory=None, is_host=False, pid=1):
    device = DeviceReport(
        name="device",
        uuid=uuid or name,
        is_host=is_host,
        free_bytes=free_bytes,
        max_buffer_bytes=2**27,
        hardware=HardwareInfo(),
    )
    return Register(
        name=name, pid=pid, address=f"ipc:///{name}", device=device, max_memory=max_memory
    )
