"""Prometheus metrics. A call only adds to a few plain numbers; the rest happens at a scrape.

Every label has a small, fixed set of values. A tensor's name is never one.
"""

import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from tensord_server.rpc.service import Service

if TYPE_CHECKING:
    from tensord_server.cluster import Node

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# From a fetch on the local lane to a snapshot.
_BOUNDS_S = (25e-6, 1e-4, 2.5e-4, 1e-3, 2.5e-3, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0)
_BOUND_LABELS = (*map(str, _BOUNDS_S), "+Inf")

# Fields of PlaceStats.
_PLACE_GAUGES = {
    "capacity_bytes": "The most that the place may reserve.",
    "allocated_bytes": "Bytes in blocks.",
    "reserved_bytes": "Bytes of committed pages: allocated, releasable and fragmented.",
    "pinned_bytes": "Bytes in blocks that readers pin.",
    "releasable_bytes": "Bytes of committed pages with no live byte.",
    "fragmented_bytes": "Free bytes on pages that also have live ones.",
    "peak_allocated_bytes": "The most ever allocated.",
    "peak_reserved_bytes": "The most ever reserved.",
    "heap_bytes": "Heap that counts against the capacity: LoDs, attrs, long names, scratch.",
    "blocks": "Allocated blocks.",
}
_PLACE_COUNTERS = {
    "moved_bytes": "Bytes moved by compaction.",
    "copied_bytes": "Bytes copied because a write met a pinned block.",
    "spilled_bytes": "Bytes spilled from the place to disk.",
}


class _Series:
    __slots__ = ("counts", "seconds")

    def __init__(self) -> None:
        self.counts = [0] * len(_BOUND_LABELS)
        self.seconds = 0.0


class Metrics(Collector):
    def __init__(self, service: Service, node: "Node | None" = None) -> None:
        self._service = service
        self._lock = threading.Lock()
        self._calls: dict[tuple[str, str], _Series] = {}
        self._errors: Counter[tuple[str, str, str]] = Counter()
        self._registry = CollectorRegistry()  # Its own: a process may run several servers.
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        if node is not None:
            from tensord_server.monitor.cluster_metrics import ClusterMetrics

            self._registry.register(ClusterMetrics(node))

    def observe(self, method: str, lane: str, seconds: float, reason: str) -> None:
        bucket = bisect_left(_BOUNDS_S, seconds)
        with self._lock:
            try:
                series = self._calls[method, lane]
            except KeyError:
                series = self._calls[method, lane] = _Series()
            series.counts[bucket] += 1
            series.seconds += seconds
            if reason:
                self._errors[method, lane, reason] += 1

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        store = self._service.store
        info = GaugeMetricFamily("tensord_info", "The server's version.", labels=["version"])
        info.add_metric([self._service.hello.version], 1)
        yield info
        yield GaugeMetricFamily("tensord_tensors", "Names bound.", len(store.catalog.entries))
        yield GaugeMetricFamily("tensord_waits", "Calls parked in Wait.", len(store.waits))
        yield from self._place_metrics()
        yield from self._call_metrics()

    def _place_metrics(self) -> Iterator[Metric]:
        places = [place.stats() for place in self._service.store.pool.places.values()]
        for field, text in (_PLACE_GAUGES | _PLACE_COUNTERS).items():
            kind = GaugeMetricFamily if field in _PLACE_GAUGES else CounterMetricFamily
            family = kind(f"tensord_{field}", text, labels=["place"])
            for stats in places:
                family.add_metric([stats.place], getattr(stats, field))
            yield family

    def _call_metrics(self) -> Iterator[Metric]:
        with self._lock:
            series = [(key, one.counts.copy(), one.seconds) for key, one in self._calls.items()]
            failed = self._errors.copy()
        labels = ["method", "lane"]
        calls = CounterMetricFamily("tensord_calls", "Calls, failed ones too.", labels=labels)
        latency = HistogramMetricFamily("tensord_call_seconds", "Time in handlers.", labels=labels)
        errors = CounterMetricFamily("tensord_errors", "Failed calls.", labels=[*labels, "reason"])
        for key, counts, seconds in sorted(series):
            calls.add_metric(key, sum(counts))
            buckets = zip(_BOUND_LABELS, accumulate(counts), strict=True)
            latency.add_metric(key, list(buckets), seconds)
        for cause, count in sorted(failed.items()):
            errors.add_metric(cause, count)
        yield from (calls, latency, errors)
