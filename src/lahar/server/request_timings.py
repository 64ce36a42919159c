"""Where a request's time went, as its reply, the log and the live page tell it."""

import time
from collections import deque
from collections.abc import Sequence

from lahar.protocol.logs import Logger
from lahar.server.choices import Choice
from lahar.server.intake import Json

REQUESTS_KEPT = 20


def timings_of(choices: Sequence[Choice]) -> Json:
    """Of the choice that ended last. Where llama-server has the same figure, it has its name."""
    choice = max(choices, key=lambda choice: choice.last_token_s)
    times, computed = choice.times, choice.prompt_tokens - choice.cached_tokens
    return {
        "prepare_ms": round(1000 * choice.preparing_s, 3),
        "queue_ms": _ms(times.queue_ns),
        "cache_n": choice.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": _ms(times.prefill_ns),
        "prompt_per_second": _rate(computed, times.prefill_ns),
        "predicted_n": choice.tokens,
        "predicted_ms": _ms(times.decode_ns),
        "predicted_per_second": _rate(choice.tokens - 1, times.decode_ns),
        "paused_ms": _ms(times.paused_ns),
        "preemptions": times.preemptions,
        "moves": times.moves,
    }


class RecentRequests:
    def __init__(self, log: Logger) -> None:
        self.entries: deque[Json] = deque(maxlen=REQUESTS_KEPT)
        self._log = log

    def add(self, model: str, outcome: str, choices: Sequence[Choice]) -> None:
        fields = {"model": model, "outcome": outcome} | timings_of(choices)
        self._log.info("a request ended", **fields)
        self.entries.append(fields | {"time": time.time()})


def _ms(ns: int) -> float:
    return round(ns / 1e6, 3)


def _rate(tokens: int, ns: int) -> float:
    return round(1e9 * tokens / ns, 2) if ns and tokens > 0 else 0
