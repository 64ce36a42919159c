"""A worker that another Lahar process starts: `python -m lahar.worker`.

It reads its key and its launch from stdin, and lives until that closes, which happens however the
parent ends. If it cannot go on, it writes the reason to stdout for the parent to report.
"""

import os
import shutil
import sys
import threading
from typing import BinaryIO

from lahar.protocol.errors import LaharError
from lahar.protocol.keys import Key
from lahar.protocol.logs import stderr_logger
from lahar.protocol.shortcut import scheduler_in
from lahar.protocol.system import taken_from
from lahar.worker.children import WorkerLaunch
from lahar.worker.process import run_worker
from lahar.worker.service import Identity


def _exit_with_parent(stdin: BinaryIO, folder: str | None) -> None:
    os.read(stdin.fileno(), 1)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    # The main thread may be deep in a driver call, and the system frees everything anyway.
    os._exit(0)


def main() -> None:
    stdin = taken_from(sys.stdin.fileno(), "r")
    key, told = stdin.readline().decode().strip(), stdin.readline()
    if not told:
        return
    launch = WorkerLaunch.model_validate_json(told)
    threading.Thread(target=_exit_with_parent, args=[stdin, launch.folder], daemon=True).start()
    log = stderr_logger(quiet=launch.folder is not None)
    folder = launch.folder
    private = (f"ipc://{folder}/{launch.turn}", scheduler_in(folder)) if folder else ()
    try:
        identity = Identity(launch.config, Key.parse(key, "stdin") if key else None, log, *private)
        run_worker(
            identity,
            launch.turn,
            launch.siblings,
            measures=launch.measures,
            ample_bytes=launch.ample_bytes,
        )
    except LaharError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(2)


if __name__ == "__main__":
    main()
