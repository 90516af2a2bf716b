"""What /metrics reports."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from logitd.engine.updates import EngineStats

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, stats: Callable[[], EngineStats]) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_EngineCollector(stats))
        ProcessCollector(registry=self.registry)
        self.queue_time = self._seconds("request_queue_time", "From a request's submission to its first step")
        self.first_token = self._seconds("time_to_first_token", "From a request's arrival to its first result")
        self.inter_token = self._seconds("inter_token_latency", "Between one request's consecutive results")
        self.duration = self._seconds("request_duration", "From a request's arrival to its last byte")
        self.requests = Counter("logitd_requests", "Ended requests", ["route", "status"], registry=self.registry)
        self.open_requests = Gauge("logitd_open_requests", "Requests being served", registry=self.registry)
        self.result_bytes = Gauge("logitd_result_bytes", "Memory charged to open requests", registry=self.registry)

    def _seconds(self, name: str, about: str) -> Histogram:
        return Histogram(f"logitd_{name}_seconds", about, buckets=_SECONDS, registry=self.registry)


class _EngineCollector(Collector):
    def __init__(self, stats: Callable[[], EngineStats]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for name, about, value in (
            ("sequences_waiting", "Sequences not yet running", stats.waiting),
            ("sequences_running", "Sequences running", stats.running),
            ("kv_cache_slots", "The KV cache's size, in tokens", stats.cache_slots),
            ("kv_cache_held_slots", "Slots in use by running sequences", stats.held_slots),
            ("kv_cache_cached_slots", "Slots kept for later requests", stats.cached_slots),
            ("kv_cache_usage_ratio", "The share of slots in use", stats.held_slots / stats.cache_slots),
            (
                "prefix_cache_hit_ratio",
                "Cached over all prompt tokens",
                stats.cached_tokens / (stats.prompt_tokens or 1),
            ),
        ):
            yield GaugeMetricFamily(f"logitd_{name}", about, value)
        for name, about, value in (
            ("prompt_tokens", "Prompt tokens of all sequences", stats.prompt_tokens),
            ("cached_prompt_tokens", "Prompt tokens found in the prefix cache", stats.cached_tokens),
            ("generated_tokens", "Tokens sampled", stats.generated_tokens),
            ("forward_rows", "Tokens run through the model", stats.forward_rows),
            ("head_rows", "Positions run through the head", stats.head_rows),
            ("speculative_draft_tokens", "Guessed tokens that the model checked", stats.guessed_tokens),
            ("speculative_accepted_tokens", "Those that were right", stats.accepted_guesses),
            ("steps", "Engine steps", stats.steps),
            ("preemptions", "Sequences put back to wait for a seat, or for room in the cache", stats.preemptions),
        ):
            yield CounterMetricFamily(f"logitd_{name}", about, value)
