"""Measures a stream's pauses while another client sends the costliest requests.

PYTHONPATH=tests python -m support.pauses MODEL
"""

import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from support import costly
from support.servers import ENDLESS, serving


def gaps_ms(server, work):
    """Between the tokens of a stream that lasts for as long as `work`."""
    working, times = threading.Thread(target=work), []
    with server.complete("a", stream=True, max_tokens=8000, extra_body=ENDLESS) as stream:
        for _ in stream:
            times.append(time.perf_counter())
            if len(times) == 20:
                working.start()
            if len(times) > 20 and not working.is_alive():
                return np.diff(times[19:]) * 1000
    sys.exit("the stream ended first; use a model with a longer context")


def main(model):
    schemas = (costly.chat(**costly.held_to(schema)) for schema in costly.SCHEMAS.values())
    bodies = [*schemas, *costly.bodies().values()]

    def send_all():
        for body in bodies:
            server.request("/v1/chat/completions", body)

    with tempfile.TemporaryDirectory() as folder, serving(Path(folder), model) as server:
        scheduler = psutil.Process(server.process.pid)
        for name, work in {"alone": lambda: time.sleep(5), "beside them": send_all}.items():
            gaps = gaps_ms(server, work)
            print(
                f"{name}: {len(gaps):,} gaps, median {np.median(gaps):.1f} ms, "
                f"longest {gaps.max():.1f} ms; the scheduler has "
                f"{scheduler.memory_info().rss / 1e6:.1f} MB"
            )


if __name__ == "__main__":
    main(sys.argv[1])
