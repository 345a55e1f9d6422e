"""Prometheus metrics. No label takes a value that a caller chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .. import Event


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.responses = Histogram(
            "shardgate_response_seconds",
            "Time to answer, waiting included",
            ["route", "status"],
            buckets=(0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60),
            registry=registry,
        )
        self.waiting = Gauge(
            "shardgate_waiting_callers", "Acquires in progress with a wait", registry=registry
        )
        self._decisions = Counter(
            "shardgate_decisions", "Acquires", ["decision", "degraded"], registry=registry
        )

    def on_event(self, event: Event) -> None:
        self._decisions.labels(event.decision, "true" if event.degraded else "false").inc()
