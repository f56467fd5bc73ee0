"""The metrics of a server in a cluster. A scrape reads the server's view, and never asks etcd."""

import heapq
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tensord_server.cluster import Node
from tensord_server.cluster.pulls import CAUSES
from tensord_server.store.followers import followers_by_prefix
from tensord_server.store.leases import Leases

MAX_SET_LABELS = 64  # The sets that lag most have a series each.


class ClusterMetrics(Collector):
    def __init__(self, node: Node, leases: Leases) -> None:
        self._leases = leases
        self._node = node

    def _lags(self) -> Iterator[Metric]:
        """Yields the lag of this server's copies, and that of its slowest follower of each set."""
        fleet, sets = self._node.fleet, self._node.mirror.view.sets
        followed = {
            at: some for at, some in followers_by_prefix(self._leases).items() if at in sets
        }
        slowest = {at: min(one.revision for one in some) for at, some in followed.items()}
        for whose, revisions in (("", fleet.held()), ("follower_", slowest)):
            lags = {prefix: fleet.lag(prefix, revision) for prefix, revision in revisions.items()}
            worst = heapq.nlargest(MAX_SET_LABELS, sorted(lags), key=lambda at: lags[at].seconds)
            for position, (unit, text) in enumerate(
                (("versions", "Later versions of the set."), ("seconds", "The age of the first."))
            ):
                family = GaugeMetricFamily(
                    f"tensord_cluster_{whose}lag_{unit}", text, labels=["set"]
                )
                for prefix in worst:
                    family.add_metric([prefix], lags[prefix][position])
                yield family
        count = sum(map(len, followed.values()))
        yield GaugeMetricFamily("tensord_cluster_followers", "Followers on this server.", count)

    def collect(self) -> Iterator[Metric]:
        node = self._node
        view, pulls, sent = node.mirror.view, node.pulls, node.serving
        running = pulls.running()
        yield from self._lags()
        states = [view.state(record) for record in view.sets.values()]
        for name, text, value in (
            ("etcd_up", "Whether etcd is in reach.", not node.mirror.failure),
            ("servers", "Servers with a lease.", len(view.servers)),
            ("sets", "Cluster sets.", len(states)),
            (
                "sets_held",
                "Sets that this server holds, or a shard of.",
                len(node.copies.prefixes()),
            ),
            ("pulls_running", "Pulls under way.", len(running)),
            ("draining", "Whether this server takes no more replicas.", node.is_draining),
            ("sets_short", "Sets with some replicas, but too few.", states.count("short")),
            ("sets_lost", "Sets with no replica.", states.count("lost")),
        ):
            yield GaugeMetricFamily(f"tensord_cluster_{name}", text, value)
        for name, text, total in (
            ("pulled_bytes", "Bytes received in completed pulls.", pulls.pulled_bytes),
            (
                "pulled_for_bytes",
                "The tensors' bytes that those stood for.",
                pulls.pulled_for_bytes,
            ),
            ("reused_bytes", "Bytes that pulls found unchanged.", pulls.reused_bytes),
            ("served_bytes", "Bytes of the pulls that this server took on.", sent.sent_bytes),
            ("served_for_bytes", "The tensors' bytes that those stood for.", sent.sent_for_bytes),
            ("mismatches", "Transfers that failed their digests.", pulls.mismatches),
            (
                "damaged_copies",
                "Own copies that failed their digests.",
                node.copies.replicas.damaged,
            ),
            ("pull_seconds", "Time in completed pulls.", pulls.seconds),
            ("repairs", "Pulls that made up for a lost replica.", pulls.completed["repair"]),
        ):
            yield CounterMetricFamily(f"tensord_cluster_{name}", text, total)
        for name, text, counts in (
            ("pulls", "Completed pulls.", pulls.completed),
            ("pull_failures", "Failed pulls.", pulls.failed),
        ):
            family = CounterMetricFamily(f"tensord_cluster_{name}", text, labels=["cause"])
            for cause in CAUSES:
                family.add_metric([cause], counts[cause])
            yield family
