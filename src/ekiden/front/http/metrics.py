"""Prometheus metrics. A worker's are read from its latest report when scraped, so they cost nothing per token."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ekiden.front.front import Front
from ekiden.front.status import cluster_info

# Fields of a worker in /cluster_info.
_GAUGES = {
    "running": "Requests being computed.",
    "waiting": "Requests queued.",
    "pages": "Pages in the KV pool.",
    "pages_held": "Pages that requests, leases or transfers hold.",
    "routed_requests": "Requests that this front counts against the worker.",
}
_COUNTERS = {
    "computed_tokens": "Prompt tokens computed.",
    "reused_tokens": "Prompt tokens found in the cache.",
    "fetched_tokens": "Prompt tokens pulled from a peer.",
    "missed_fetches": "Fetches that ended with the worker computing instead.",
    "generated_tokens": "Output tokens.",
    "preemptions": "Requests set aside for lack of pages.",
    "steps": "Steps of the engine.",
}
# Fields of /cluster_info itself.
_FRONT = {
    "unplaced_requests": (GaugeMetricFamily, "Requests that wait for a worker to come up."),
    "moved_requests": (CounterMetricFamily, "Times that a request was moved off a lost worker."),
    "local_prefills": (CounterMetricFamily, "Prompts that no context worker could take."),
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
        cluster = cluster_info(self._front)
        workers = cluster["workers"]
        yield GaugeMetricFamily("ekiden_workers", "Workers alive.", len(workers))
        yield GaugeMetricFamily("ekiden_problems", "Entries under problems in /cluster_info.", len(cluster["problems"]))
        for field, (family, meaning) in _FRONT.items():
            yield family(f"ekiden_{field}", meaning, cluster[field])
        for family, fields in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, meaning in fields.items():
                metric = family(f"ekiden_{field}", meaning, labels=["worker"])
                for worker in workers:
                    metric.add_metric([worker["id"]], worker[field])
                yield metric
