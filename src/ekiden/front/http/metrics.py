"""Prometheus metrics. A worker's are read from its latest report when scraped, and latencies are taken when a request
ends, so none costs anything per token.
"""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ekiden.front.choice import Choice
from ekiden.front.front import Front
from ekiden.front.http.admission import Admission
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
    "reloaded_tokens": "Of those, the ones read back from host memory or disk.",
    "fetched_tokens": "Prompt tokens pulled from a peer.",
    "missed_fetches": "Fetches that ended with the worker computing instead.",
    "generated_tokens": "Output tokens.",
    "drafted_tokens": "Output tokens guessed ahead by a drafter.",
    "accepted_tokens": "Those that the model confirmed.",
    "preemptions": "Requests set aside for lack of pages.",
    "steps": "Steps of the engine.",
}
# Fields of /cluster_info itself.
_FRONT = {
    "unplaced_requests": (GaugeMetricFamily, "Requests that wait for a worker to come up."),
    "moved_requests": (CounterMetricFamily, "Times that a request was moved off a lost worker."),
    "local_prefills": (CounterMetricFamily, "Prompts that no context worker could take."),
}
_BUCKETS_SEC = [float(f"{step}e{power}") for power in range(-4, 3) for step in (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8)]


class Metrics(Collector):
    def __init__(self, front: Front, admission: Admission) -> None:
        self._front, self._admission = front, admission
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.responses = Counter("ekiden_http_responses", "HTTP replies.", ["route", "status"], registry=self._registry)
        self._prompt_tokens = Counter("ekiden_prompt_tokens", "Prompt tokens of requests.", registry=self._registry)
        self._cached_tokens = Counter("ekiden_cached_tokens", "Those found in any cache.", registry=self._registry)
        self._first_token = self._histogram("time_to_first_token", "From a request's arrival to its first token.")
        self._per_token = self._histogram("time_per_output_token", "A reply's mean time between tokens.")
        self._whole = self._histogram("request_duration", "From a request's arrival to its last token.")
        self._queue = self._histogram("queue_time", "The wait before a prompt is computed.")
        self._transfer = self._histogram("transfer_time", "The part of a fetch that did not overlap the prefill.")

    def observe(self, choices: list[Choice], received_sec: float) -> None:
        for choice in choices:
            if choice.started_sec is None:
                continue
            self._prompt_tokens.inc(choice.submit.prompt_len)
            self._cached_tokens.inc(choice.started.cached_tokens)
            first_token_sec, decode_sec = choice.started_sec - received_sec, choice.decode_ms / 1000
            self._first_token.observe(first_token_sec)
            self._queue.observe(choice.started.queue_ms / 1000)
            if choice.started.transfer_ms:
                self._transfer.observe(choice.started.transfer_ms / 1000)
            if choice.finish_reason in ("stop", "length", "tool_calls"):
                self._whole.observe(first_token_sec + decode_sec)
                if len(choice.tokens) > 1:
                    self._per_token.observe(decode_sec / (len(choice.tokens) - 1))

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        cluster = cluster_info(self._front)
        workers = cluster["workers"]
        yield GaugeMetricFamily("ekiden_workers", "Workers alive.", len(workers))
        yield GaugeMetricFamily("ekiden_pending_requests", "Requests running or queued.", self._admission.pending)
        yield GaugeMetricFamily("ekiden_problems", "Entries under problems in /cluster_info.", len(cluster["problems"]))
        for field, (family, meaning) in _FRONT.items():
            yield family(f"ekiden_{field}", meaning, cluster[field])
        for family, fields in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, meaning in fields.items():
                metric = family(f"ekiden_{field}", meaning, labels=["worker"])
                for worker in workers:
                    metric.add_metric([worker["id"]], worker[field])
                yield metric
        shares = GaugeMetricFamily("ekiden_pool_share", "Held pages by attention window.", labels=["worker", "window"])
        for worker in workers:
            for window, share in worker["pool_shares"].items():
                shares.add_metric([worker["id"], window], share)
        yield shares

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"ekiden_{name}_seconds", meaning, buckets=_BUCKETS_SEC, registry=self._registry)
