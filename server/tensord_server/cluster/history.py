"""A cluster set's history, which etcd has: listing it, and going back in it from any server."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace

from tensord.errors import NotFound
from tensord.results import VersionInfo
from tensord.v1.version_service_pb2 import RollbackRequest
from tensord_server.catalog import Catalog
from tensord_server.cluster.commits import Commits
from tensord_server.cluster.descriptions import Descriptions
from tensord_server.cluster.marks import Marks
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.orders import Order
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.pulls import Pulls, revisions_left
from tensord_server.cluster.sources import Unwanted
from tensord_server.cluster.view import Record, View
from tensord_server.store.resolver import NoReplica, PublishOptions

_REVISIONS_NAMED = 16


def options_of(record: Record) -> PublishOptions:
    """Returns the options that would publish a set as it is now."""
    ttl_s = max(1.0, record.expires - time.time()) if record.expires else None
    return PublishOptions("", False, {}, ttl_s, None, record.replicas)


def at_revision(view: View, newest: Record, revision: int, *, or_open: bool = False) -> Record:
    """Returns the version of a set that has that revision."""
    retained = list(newest.versions.values())
    for record in [*retained, *(view.opened.get(newest.prefix, ()) if or_open else ())]:
        if record.revision == revision:
            return record
    listed = ", ".join(str(one.revision) for one in retained[:_REVISIONS_NAMED])
    raise NotFound(
        f"{newest.prefix!r} has no version at revision {revision}; it has {listed}"
        f"{' and more' * (len(retained) > _REVISIONS_NAMED)}. Publish with keep=N to retain more"
    )


@dataclass(eq=False)
class History:
    _catalog: Catalog
    _mirror: Mirror
    _marks: Marks
    _peers: Peers
    _descriptions: Descriptions
    _pulls: Pulls
    _commits: Commits

    def versions(self, newest: Record) -> list[VersionInfo]:
        """Returns the versions that can be read, newest first. It pulls no tensor.

        Those that only this server remembers are among them, if the newest is lost or etcd is
        younger than they are.
        """
        catalog, prefix = self._catalog, newest.prefix
        with catalog.transaction():
            own = (
                [catalog.newest(prefix), *catalog.older(prefix)]
                if catalog.version_at(prefix)
                else []
            )
            copies = {version.revision: replace(version) for version in own}
        found: dict[int, VersionInfo] = {}
        absent = [one for one in newest.versions.values() if one.revision not in copies]
        for holders in self._marks.holders(absent):
            if holders.state != "lost":
                record = holders.record
                with suppress(NoReplica, Unwanted):
                    attrs = dict(
                        self._descriptions.attrs(record, self._pulls.sources(Order(record)))
                    )
                    found[record.revision] = VersionInfo(
                        prefix, record.revision, attrs, record.tensors, record.nbytes
                    )
        kept_from = newest.kept_from if newest.revision in {*found, *copies} else 0
        found |= {at: version.info() for at, version in copies.items() if at >= kept_from}
        if not found and self._mirror.sync().is_newest(prefix, newest.version):
            raise NoReplica(f"no server holds {prefix!r}; start one that did, or publish it again")
        return [found[revision] for revision in sorted(found, reverse=True)]

    def rollback(self, newest: Record, revision: int, if_revision: int | None) -> int | None:
        """Returns None if this server has the version whole, and is to publish it again itself."""
        prefix, view = newest.prefix, self._mirror.view
        is_sharded = any(x.shards and x.revision == revision for x in newest.versions.values())
        is_here = self._catalog.version_at(prefix) and revision in self._catalog.revisions(prefix)
        if is_here and not is_sharded:
            return None
        (holders,) = self._marks.holders([old := at_revision(view, newest, revision)])
        if is_sharded and holders.replicas:
            return self._commits.commit_again(
                old, replace(options_of(newest), if_revision=if_revision)
            )
        if is_here:  # A shard is lost, and only whole copies are left.
            return None
        request = RollbackRequest(prefix=prefix, revision=revision, if_revision=if_revision)
        others = sorted(
            holders.whole.keys() - {self._peers.address}, key=lambda x: x != newest.publisher
        )
        self._mirror.knowing(others[:1])
        for address in others[:1]:
            with self._peers.calling(address) as link:
                return int(link.call("Rollback", request).revision)
        raise NoReplica(
            f"no server holds all of {prefix}@{revision}{revisions_left(self._catalog, prefix)}"
        )
