"""Hands this server's copies to others, so that it can stop with no set lost or short."""

import logging
import threading
import time
from dataclasses import dataclass, field, replace

from tensord.errors import TensordError, Unavailable
from tensord.results import DrainResult
from tensord_server.cluster.copies import Copies
from tensord_server.cluster.marks import Marks
from tensord_server.cluster.membership import Membership
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.orders import Order
from tensord_server.cluster.recruiting import Recruiter
from tensord_server.cluster.view import Record
from tensord_server.store.resolver import Wanted

_PAUSE_S = 0.02
_ERRORS_NAMED = 4

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Drainer:
    _mirror: Mirror
    _membership: Membership
    _marks: Marks
    _copies: Copies
    _recruiter: Recruiter
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def drain(self, is_wanted: Wanted) -> DrainResult:
        """If it fails, the server goes on as it did before."""
        with self._lock:
            was_draining = self._membership.is_draining
            try:
                self._membership.set_draining(True)
                self._await_publishes(is_wanted)
                handed, errors = self._hand_over_all()
                if errors:
                    raise type(errors[0])("; ".join(map(str, errors[:_ERRORS_NAMED])))
                return DrainResult(tuple(sorted(handed)), tuple(self._left()))
            except BaseException:
                self._membership.set_draining(was_draining, must_tell=False)
                raise

    def undo(self) -> None:
        with self._lock:
            self._membership.set_draining(False)

    def _versions_here(self) -> set[str]:
        """Returns the ids of the versions of which this server offers a replica or a shard."""
        return {id.partition(".")[0] for id in self._copies.offered()}

    def _await_publishes(self, is_wanted: Wanted) -> None:
        """Waits until no publish that is under way counts on this server."""
        while True:
            is_idle = self._membership.is_idle  # First, so that the view has what those proposed.
            proposed = self._mirror.refresh().proposals.keys()
            if is_idle and proposed.isdisjoint(self._versions_here()):
                return
            if not is_wanted():
                raise Unavailable("the drain has been given up")
            time.sleep(_PAUSE_S)

    def _hand_over_all(self) -> tuple[list[str], list[TensordError]]:
        """Goes on after a failure, and saves most in the least time, since a stop may cut it short.

        No later version counts on this server, so one pass is enough.
        """
        handed, errors = [], []
        for record in sorted(self._mirror.view.sets.values(), key=lambda x: (x.replicas, x.nbytes)):
            try:
                if self._hand_over(record):
                    handed.append(record.prefix)
            except TensordError as error:
                errors.append(error)
        return handed, errors

    def _hand_over(self, record: Record) -> bool:
        """Says whether this server had a copy that the version counts on."""
        shards, offered = range(record.shards) or [None], self._copies.offered()
        orders = [order for n in shards if (order := Order(record, n)).id in offered]
        own = self._membership.address
        for order in orders:
            servers = self._mirror.view.servers
            others = {x for x, one in servers.items() if x != own and not one.is_draining}
            if not others:
                raise Unavailable(f"no other server can take {record.prefix!r}; start one first")
            wanted = replace(
                order, record=replace(record, replicas=min(record.replicas, len(others)))
            )
            having, refusals = self._marks.holders_of(order.id), dict[str, TensordError]()
            try:  # Those that have it are asked too, since a mark outlives a dead server.
                self._recruiter.recruit(wanted, (), having, refusals, without=own)
            except TensordError as error:
                if not (view := self._mirror.sync()).is_newest(record.prefix, record.version):
                    break
                # All others have been asked. It is enough if those that are up have taken it.
                took = [x for x in others - refusals.keys() if x in view.servers]
                is_held = not set(took).isdisjoint(self._marks.holders_of(order.id))
                if not (is_held and all(isinstance(x, Unavailable) for x in refusals.values())):
                    causes = "; ".join(f"{x}: {one}" for x, one in refusals.items()) or error
                    raise type(error)(f"too few servers took {record.prefix!r}. {causes}") from None
        if orders:
            log.info("other servers have taken %r over", record.prefix)
        return bool(orders)

    def _left(self) -> list[str]:
        """Describes the older and the open versions that need this server."""
        offered, view = self._versions_here(), self._mirror.view
        older = [
            one
            for newest in view.sets.values()
            for one in newest.versions.values()
            if one.content != newest.content
        ]
        opened = [one for some in view.opened.values() for one in some]
        here = [one for one in (*older, *opened) if offered & {one.version, one.content}]
        return [
            f"the {'open' if found.record in opened else 'older'} version "
            f"{found.record.prefix}@{found.record.revision}"
            for found in self._marks.holders(here)
            if found.without(self._membership.address).state == "lost"
        ]
