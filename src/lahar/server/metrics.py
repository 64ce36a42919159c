"""What `/metrics` reports."""

from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from lahar.protocol.status import ClusterStatus, ServingStatus
from lahar.server.choices import Choice

Outcome: TypeAlias = Literal["completed", "refused", "failed", "cancelled"]

_SECONDS = [step * 10.0**power for power in range(-3, 2) for step in (1, 2, 5)]


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"lahar_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"lahar_{name}", meaning, buckets=_SECONDS, registry=registry)

        self._requests = counter("requests", "Requests for completions that ended.", "outcome")
        self._prompt = counter("prompt_tokens", "Tokens in prompts.")
        self._cached = counter("cached_tokens", "Prompt tokens found in the prefix cache.")
        self._completion = counter("completion_tokens", "Tokens generated.")
        self._first = histogram("time_to_first_token_seconds", "From a request to a first token.")
        self._pace = histogram("time_per_token_seconds", "A choice's mean time between tokens.")
        for outcome in get_args(Outcome):
            self._requests.labels(outcome)

    def record(self, outcome: Outcome, choices: Sequence[Choice], asked_s: float) -> None:
        self._requests.labels(outcome).inc()
        for choice in choices:
            if choice.tokens:
                self._prompt.inc(choice.prompt_tokens)
                self._cached.inc(choice.cached_tokens)
                self._completion.inc(choice.tokens)
                self._first.observe(choice.first_token_s - asked_s)
            if choice.tokens > 1:
                decoding_s = choice.last_token_s - choice.first_token_s
                self._pace.observe(decoding_s / (choice.tokens - 1))

    def render(self, cluster: ClusterStatus, *, is_ready: bool) -> bytes:
        return generate_latest(_Snapshot(self._registry, cluster, is_ready))


class _Snapshot(Collector):
    def __init__(self, totals: Collector, cluster: ClusterStatus, is_ready: bool) -> None:
        self._totals = totals
        self._cluster = cluster
        self._is_ready = is_ready

    def collect(self) -> Iterator[Metric]:
        for family in self._totals.collect():
            family.samples = [s for s in family.samples if not s.name.endswith("_created")]
            yield family
        yield GaugeMetricFamily("lahar_ready", "1 while the model is loaded.", self._is_ready)
        yield GaugeMetricFamily("lahar_workers", "Workers joined.", len(self._cluster.workers))
        meaning = "Timing events that the disk refused or fell behind on."
        yield CounterMetricFamily("lahar_timing_log_dropped", meaning, self._cluster.dropped_events)
        if serving := _summed(self._cluster):
            for name, meaning, value in (
                ("sequences_running", "Sequences that hold KV pages.", serving.running),
                ("sequences_waiting", "Sequences that wait for their turn.", serving.waiting),
                ("kv_tokens", "Tokens that the KV pool has room for.", serving.kv_tokens),
                ("kv_tokens_used", "The room that sequences hold.", serving.kv_tokens_used),
                ("recurrent_slots", "Slots for recurrent state.", serving.recurrent_slots),
                (
                    "recurrent_slots_used",
                    "Those that sequences hold.",
                    serving.recurrent_slots_used,
                ),
            ):
                yield GaugeMetricFamily(f"lahar_{name}", meaning, value)
            meaning = "Sequences that had to give up their pages."
            yield CounterMetricFamily("lahar_preemptions", meaning, serving.preemptions)
            drafted, accepted = serving.drafted_tokens, serving.accepted_tokens
            for name, meaning, value in (
                ("drafted", "Guessed tokens that steps tried.", drafted),
                ("accepted", "Those that were right.", accepted),
                ("wasted", "Those that were wrong, or followed a wrong one.", drafted - accepted),
            ):
                yield CounterMetricFamily(f"lahar_{name}_tokens", meaning, value)


def _summed(cluster: ClusterStatus) -> ServingStatus | None:
    """Over the models that have been loaded."""
    each = [model.serving.model_dump() for model in cluster.models if model.serving]
    totals = {name: sum(fields[name] for fields in each) for name in ServingStatus.model_fields}
    return ServingStatus.model_validate(totals) if each else None
