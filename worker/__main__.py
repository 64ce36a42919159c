"""A worker that a local cluster starts: `python -m lahar.worker CONFIG_JSON TURN FOLDER`.

It lives until its stdin closes, which happens however the parent ends. If it cannot go on, it
writes the reason to stdout for the parent to report.
"""

import os
import shutil
import sys
import threading

from lahar.protocol.errors import LaharError
from lahar.protocol.logs import stderr_logger
from lahar.worker.config import WorkerConfig
from lahar.worker.process import run_worker


def _exit_with_parent(folder: str) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    # The main thread may be deep in a driver call, and the system frees everything anyway.
    os._exit(0)


def main(config: str, turn: str, folder: str) -> None:
    threading.Thread(target=_exit_with_parent, args=[folder], daemon=True).start()
    try:
        run_worker(WorkerConfig.model_validate_json(config), stderr_logger(quiet=True), int(turn))
    except LaharError as error:
        print(error)
        sys.exit(2)


if __name__ == "__main__":
    main(*sys.argv[1:])
