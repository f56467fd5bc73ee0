"""Prometheus metrics. Calls are counted as they end, and all else is read at a scrape.

Every label has few values. A tensor's name is never one, only an admin can add a space, and a
server has few queues.
"""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tensord_server.catalog import Version
from tensord_server.rpc.service import Service
from tensord_server.sets.drafts.draft import open_drafts
from tensord_server.spaces import policies, usage

if TYPE_CHECKING:
    from tensord_server.cluster import Node

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# From a fetch on the local lane to a snapshot.
_BOUNDS_S = (25e-6, 1e-4, 2.5e-4, 1e-3, 2.5e-3, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0)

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
    "history_bytes": "Bytes in blocks that only older versions of sets have.",
    "draft_bytes": "Bytes in blocks of open drafts.",
    "index_bytes": "Shared memory of the index for local reads, outside the capacity.",
    "blocks": "Allocated blocks.",
}
_PLACE_COUNTERS = {
    "moved_bytes": "Bytes moved by compaction.",
    "copied_bytes": "Bytes copied because a write met a pinned block.",
    "spilled_bytes": "Bytes spilled from the place to disk.",
}
# Fields of SpaceInfo.
_SPACE_METRICS = {
    "quota": (GaugeMetricFamily, "quota_bytes", "The most that a space may be charged."),
    "charged_bytes": (GaugeMetricFamily, "charged_bytes", "Made in a space, and not yet freed."),
    "evictions": (CounterMetricFamily, "evictions", "Tensors and sets that it has evicted."),
    "evicted_bytes": (CounterMetricFamily, "evicted_bytes", "Their bytes."),
    "refusals": (CounterMetricFamily, "refusals", "Requests that its quota has refused."),
}
# Fields of QueueStats.
_QUEUE_METRICS = {
    "capacity": (GaugeMetricFamily, "The most items that a queue may have."),
    "waiting": (GaugeMetricFamily, "Items that can be taken."),
    "taken": (GaugeMetricFamily, "Items that consumers have."),
    "set_aside": (GaugeMetricFamily, "Items that have come back too often."),
    "nbytes": (GaugeMetricFamily, "The memory of the items."),
    "put": (CounterMetricFamily, "Items added."),
    "acknowledged": (CounterMetricFamily, "Items that consumers have finished."),
    "stale": (CounterMetricFamily, "Items dropped for their steps."),
}


class Metrics(Collector):
    def __init__(self, service: Service, node: "Node | None" = None) -> None:
        self._service = service
        self._registry = own = CollectorRegistry()  # A process may run several servers.
        by = ["method", "lane"]
        calls = Counter("tensord_calls", "Calls, failed ones too.", by, registry=own)
        seconds = Histogram(
            "tensord_call_seconds", "Time in handlers.", by, registry=own, buckets=_BOUNDS_S
        )
        self._series = functools.cache(lambda *key: (calls.labels(*key), seconds.labels(*key)))
        self._errors = Counter("tensord_errors", "Failed calls.", [*by, "reason"], registry=own)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        if node is not None:
            from tensord_server.monitor.cluster_metrics import ClusterMetrics

            self._registry.register(ClusterMetrics(node, service.store.leases))

    def observe(self, method: str, lane: str, seconds: float, reason: str) -> None:
        calls, histogram = self._series(method, lane)
        calls.inc()
        histogram.observe(seconds)
        if reason:
            self._errors.labels(method, lane, reason).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        store = self._service.store
        info = GaugeMetricFamily("tensord_info", "The server's version.", labels=["version"])
        info.add_metric([self._service.hello.version], 1)
        yield info
        yield GaugeMetricFamily("tensord_tensors", "Names bound.", len(store.catalog))
        yield GaugeMetricFamily("tensord_waits", "Calls parked in Wait.", len(store.waits))
        yield CounterMetricFamily(
            "tensord_direct_reads", "Local reads that made no call.", store.direct_reads
        )
        yield GaugeMetricFamily("tensord_drafts", "Open drafts.", len(open_drafts(store)))
        retained, opened = store.catalog.retained(), store.leases.with_subjects(Version)
        yield GaugeMetricFamily("tensord_retained_versions", "Older versions.", len(retained))
        yield GaugeMetricFamily("tensord_open_versions", "Readers' open versions.", len(opened))
        yield GaugeMetricFamily("tensord_clients", "Clients.", len(self._service.clients.all()))
        yield from self._place_metrics()
        yield from self._queue_metrics()
        described = policies.describe_all(store)
        for field, (kind, name, text) in _SPACE_METRICS.items():
            family = kind(f"tensord_space_{name}", text, labels=["space"])
            for space in described:
                if (value := getattr(space, field)) is not None:
                    family.add_metric([space.prefix], value)
            yield family

    def _queue_metrics(self) -> Iterator[Metric]:
        queues = [queue.stats() for queue in self._service.queues.all()]
        for field, (kind, text) in _QUEUE_METRICS.items():
            family = kind(f"tensord_queue_{field.removeprefix('n')}", text, labels=["queue"])
            for stats in queues:
                family.add_metric([stats.name], getattr(stats, field))
            yield family

    def _place_metrics(self) -> Iterator[Metric]:
        store = self._service.store
        places = [usage.place_stats(store, place) for place in store.pool.places.values()]
        for field, text in (_PLACE_GAUGES | _PLACE_COUNTERS).items():
            kind = GaugeMetricFamily if field in _PLACE_GAUGES else CounterMetricFamily
            family = kind(f"tensord_{field}", text, labels=["place"])
            for stats in places:
                family.add_metric([stats.place], getattr(stats, field))
            yield family
