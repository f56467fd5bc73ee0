"""The transactions in etcd that propose a version, name it a set's newest, or delete the set.

A *proposal* lives on its publisher's etcd lease, so the others let go of it if that one dies.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from tensord.errors import Conflict, NotFound, Unavailable
from tensord_server.catalog import Catalog, check_revision
from tensord_server.catalog.names import overlap
from tensord_server.cluster.etcd import Etcd, Put, Refused
from tensord_server.cluster.marks import Marks, open_versions, opens_of
from tensord_server.cluster.membership import Membership
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.view import (
    CLOCK,
    Record,
    View,
    opened_key,
    proposal_key,
    set_key,
    to_json,
)
from tensord_server.store.resolver import PublishOptions

_MAX_TTL_S = 9_000_000_000  # The longest lease that etcd grants.
_MAX_COMPARED = 32  # With more versions that leave at once, the opens of all the set are compared.

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Commits:
    _catalog: Catalog
    _etcd: Etcd
    _mirror: Mirror
    _membership: Membership
    _marks: Marks

    def check(self, view: View, prefix: str, if_revision: int | None) -> None:
        if other := _in_the_way(view, prefix):
            raise Conflict(
                f"{prefix!r} overlaps the cluster set {other!r}, and sets cannot nest; "
                f"choose another prefix, or delete_all({other!r})"
            )
        if if_revision is not None:
            present = view.sets.get(prefix)
            actual = present.revision if present else self._catalog.set_revision(prefix)
            check_revision(prefix, actual, if_revision)

    @contextmanager
    def proposing(self, record: Record, nbytes: int | None = None) -> Iterator[None]:
        """Keeps a version's key in `drafts/` for the block, unless a commit takes it away.

        `nbytes` is the size of the replica that this server has of it, if any.
        """
        marks = self._marks
        try:
            marks.propose(record, nbytes)
            yield
        except BaseException:
            marks.proposals.pop(record.version, None)
            with suppress(Unavailable):
                marks.report()
            raise
        del marks.proposals[record.version]
        marks.report_soon()

    def commit(self, proposal: Record, options: PublishOptions) -> int:
        """Names a proposal the newest version, if it still stands."""

        def check(view: View) -> list[str]:
            if proposal.version not in view.proposals:
                raise Unavailable(f"{proposal.publisher} lost its lease, so nothing was published")
            is_elsewhere = proposal.shards or proposal.replicas > 1
            if is_elsewhere and self._marks.holders([proposal])[0].state != "ok":
                raise Unavailable("a server that held it has left, so nothing was published")
            return [proposal_key(proposal.version)]

        return self._name_newest(proposal, options, check)

    def commit_again(self, old: Record, options: PublishOptions) -> int:
        """Names a new version the newest that has a retained one's shards."""
        view = self._mirror.view

        def check(view: View) -> list[str]:
            if old.prefix not in view.sets or old.version not in view.sets[old.prefix].versions:
                raise NotFound(f"{old.prefix}@{old.revision} is no longer retained")
            return []

        check(view)
        newest = view.sets[old.prefix]
        record = replace(
            old,
            version=view.new_version(),
            publisher=self._membership.address,
            replicas=newest.replicas,
            keep=newest.keep,
            base="",
            shards_of=old.content,
            restores=old.revision,
        )
        return self._name_newest(record, options, check)

    def withdraw(self, proposal: Record, seen: View) -> int:
        """Ends another server's proposal. Returns its revision if it was committed, or else 0.

        `seen` is a view from before any commit. If the set has moved on, it raises Unavailable.
        """
        key = proposal_key(proposal.version)
        with self._deciding():
            if key in seen.changed and self._etcd.transact(seen.as_it_is(key), (), [key]):
                return 0
            view = self._mirror.refresh()
        if found := view.find(proposal.prefix, proposal.version):
            return found.revision
        witness = set_key(proposal.prefix) if proposal.prefix in seen.sets else CLOCK
        if view.as_it_is(witness) != seen.as_it_is(witness):
            raise Unavailable("the set has changed since")
        return 0

    def delete(self, prefix: str, if_revision: int | None) -> int | None:
        """Deletes a set on every server. Returns the number of its members, or None with no set."""
        view, is_retry = self._mirror.sync(), False
        while (record := view.sets.get(prefix)) is not None:
            check_revision(prefix, record.revision, if_revision)
            unchanged, puts = self._leaving(view, prefix, list(record.versions.values()), is_retry)
            unchanged += view.as_it_is(CLOCK, key := set_key(prefix))
            with self._deciding():
                revision = self._etcd.transact(
                    unchanged, [Put(CLOCK, str(view.last_revision)), *puts], [key]
                )
            if revision is not None:
                self._conclude(revision, record)
                return record.tensors
            view, is_retry = self._mirror.refresh(), True
        return None

    def reinstate(self, lost: Record, view: View) -> None:
        """Names a version the newest again, at its revision, if a restore of etcd has lost it."""
        last = view.sets.get(lost.prefix)
        if _in_the_way(view, lost.prefix) or (last and last.revision >= lost.revision):
            return
        record, _ = replace(lost, base="", lease=0, expires=0.0).after(last)
        clock = max(view.last_revision, record.revision, time.time_ns() // 1000) + 1
        key = set_key(record.prefix)
        puts = [Put(key, to_json(record)), *self._mirror.clock_puts(view, clock, record.revision)]
        self._marks.report()
        with self._mirror.reaching():
            revision = self._etcd.transact(view.as_it_is(CLOCK, key), puts)
        if revision is not None:
            log.warning("etcd had lost the newest %r, which is now reinstated", record.prefix)
            self._mirror.catch_up(revision)

    def _name_newest(
        self, proposal: Record, options: PublishOptions, check: Callable[[View], list[str]]
    ) -> int:
        """`check` refuses a view, or returns the keys that the commit is to find and delete."""
        prefix, view, is_retry = proposal.prefix, self._mirror.view, False
        ttl_s = min(math.ceil(options.ttl_s or 0), _MAX_TTL_S)
        while True:
            deletes, last = check(view), view.sets.get(prefix)
            self.check(view, prefix, options.if_revision)
            with self._mirror.reaching():
                lease = self._etcd.grant(ttl_s) if ttl_s else 0
            # Above the clock and the local revisions too, as a waiting reader's `after` may be one.
            issued = max(view.last_revision + 1, self._catalog.revision + 1, time.time_ns() // 1000)
            expires = time.time() + ttl_s if ttl_s else 0.0
            record, leaving = replace(
                proposal, revision=issued, lease=lease, expires=expires
            ).after(last)
            unchanged, puts = self._leaving(view, prefix, leaving, is_retry)
            unchanged += view.as_it_is(CLOCK, set_key(prefix), *deletes)
            puts += [Put(set_key(prefix), to_json(record), lease)]
            puts += self._mirror.clock_puts(view, issued, issued)
            with self._deciding():
                revision = self._etcd.transact(unchanged, puts, deletes)
            if revision is not None:
                self._conclude(revision, last)
                return issued
            self._conclude(0, record)
            view, is_retry = self._mirror.refresh(), True

    def _leaving(
        self, view: View, prefix: str, leaving: Sequence[Record], may_be_open: bool
    ) -> tuple[list[tuple[str, int]], list[Put]]:
        """Returns the conditions and writes that keep the open ones among versions that leave."""
        opens = self._marks.read([opens_of(prefix)])[0] if leaving and may_be_open else []
        versions, key = open_versions(opens), opened_key(prefix)
        unchanged = [(opens_of(prefix, x.version), 0) for x in leaving if x.version not in versions]
        if len(unchanged) > _MAX_COMPARED:
            unchanged = [(opens_of(prefix), max((one.revision for one in opens), default=0))]
        if not (kept := [one for one in leaving if one.version in versions]):
            return unchanged, []
        return unchanged + view.as_it_is(key), [
            Put(key, to_json([*view.opened.get(prefix, ()), *kept]))
        ]

    @contextmanager
    def _deciding(self) -> Iterator[None]:
        self._mirror.check()
        try:
            with self._mirror.reaching():
                yield
        except Refused:
            raise
        except Unavailable as error:
            raise Unavailable(f"{error}; whether the change took effect is unknown") from None

    def _conclude(self, revision: int, unused: Record | None) -> None:
        """Shows a transaction's result here, and frees the lease that it left without a key."""
        with suppress(Unavailable), self._mirror.reaching():
            self._mirror.catch_up(revision)
            if unused and unused.lease:
                self._etcd.revoke(unused.lease)


def _in_the_way(view: View, prefix: str) -> str | None:
    return next((other for other in view.sets if other != prefix and overlap(other, prefix)), None)
