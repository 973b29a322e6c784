"""Prometheus' metrics, under TEI's names where it has them."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

STAGES = ("tokenization", "queue", "inference")
_SECONDS = [0.001 * 2**power for power in range(18)]
_SIZES = [2**power for power in range(22)]


class Metrics:
    """One server's, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str, buckets: list[int] | list[float]) -> Histogram:
            return Histogram(f"te_{name}", meaning, buckets=buckets, registry=registry)

        self.count = Counter("te_request_count", "Requests to compute", registry=registry)
        self.success = Counter("te_request_success", "Those that were answered", registry=registry)
        self.failure = Counter("te_request_failure", "The others", ["err"], registry=registry)
        self.queue_size = Gauge(
            "te_queue_size", "Requests that wait for a batch", registry=registry
        )
        self.cache_bytes = Gauge(
            "bitlean_cache_bytes", "What language models' caches hold", registry=registry
        )
        self.input_length = histogram("request_input_length", "Tokens of a request", _SIZES)
        self.durations = {
            stage: histogram(f"request_{stage}_duration", f"Seconds of {stage}", _SECONDS)
            for stage in STAGES
        } | {"total": histogram("request_duration", "Seconds of a request", _SECONDS)}
        self._sizes = histogram("batch_next_size", "Sequences of a batch", _SIZES)
        self._tokens = histogram("batch_next_tokens", "Tokens of a batch", _SIZES)

    def answered(self, tokens: int, seconds: dict[str, float]) -> None:
        self.success.inc()
        self.input_length.observe(tokens)
        for stage, spent in seconds.items():
            self.durations[stage].observe(spent)

    def batch(self, size: int, tokens: int) -> None:
        self._sizes.observe(size)
        self._tokens.observe(tokens)
