"""Prometheus metrics. A worker's are read from its latest report when scraped, so they cost nothing per token."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ekiden.front.front import Front

# Fields of a worker in /cluster_info.
_GAUGES = {
    "running": "Requests being computed.",
    "waiting": "Requests queued.",
    "pages": "Pages in the KV pool.",
    "pages_held": "Pages that requests hold.",
}
_COUNTERS = {
    "computed_tokens": "Prompt tokens computed.",
    "reused_tokens": "Prompt tokens found in the cache.",
    "generated_tokens": "Output tokens.",
    "preemptions": "Requests set aside for lack of pages.",
    "steps": "Steps of the engine.",
}


class Metrics(Collector):
    def __init__(self, front: Front) -> None:
        self._front = front
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.responses = Counter("ekiden_http_responses", "HTTP replies.", ["route", "status"], registry=self._registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        workers = self._front.cluster_info()["workers"]
        yield GaugeMetricFamily("ekiden_workers", "Workers alive.", len(workers))
        for family, fields in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, meaning in fields.items():
                metric = family(f"ekiden_{field}", meaning, labels=["worker"])
                for worker in workers:
                    metric.add_metric([worker["id"]], worker[field])
                yield metric
