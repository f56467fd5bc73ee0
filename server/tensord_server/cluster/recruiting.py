"""Has other servers pull a version or a shard, until it has as many replicas as it must."""

import logging
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from tensord._common.parallel import run_all
from tensord.errors import TensordError, Unavailable
from tensord.v1.cluster_service_pb2 import HoldRequest
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.orders import Order
from tensord_server.cluster.peers import Peers
from tensord_server.cluster.sources import version_request

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Recruiter:
    _mirror: Mirror
    _peers: Peers

    def recruit(
        self,
        order: Order,
        holders: Collection[str],
        preferred: Sequence[str] = (),
        refusals: dict[str, TensordError] | None = None,
        without: str = "",
    ) -> None:
        """Asks as many servers as are missing at once, and others in place of those that refuse.

        It passes over `without`, those that drain, and those in `refusals`, to which it adds.
        """
        record, having, refusals = order.record, set(holders), {} if refusals is None else refusals
        view, is_fresh, ranks = self._mirror.view, False, {x: n for n, x in enumerate(preferred)}
        request = HoldRequest(version=version_request(record, view), shard=order.shard)

        def ask(address: str) -> None:
            try:
                with self._peers.calling(address) as link:
                    link.call("Hold", request)
                having.add(address)
            except TensordError as error:
                log.warning("%s could not take %r: %s", address, record.prefix, error)
                refusals[address] = error

        while (missing := record.replicas - len(having)) > 0:
            if not view.wants(record.prefix, record.version):
                raise Unavailable(f"{record.publisher} lost its lease, so nothing was published")
            others = [
                address
                for address in view.servers.keys() - having - refusals.keys() - {without}
                if not view.servers[address].is_draining
            ]
            if len(others) < missing and not is_fresh:
                view, is_fresh = self._mirror.refresh(), True
                continue
            if not others or (len(others) < missing and not record.revision):
                raise _shortage(len(having), record.replicas, refusals)
            random.shuffle(others)
            others.sort(key=lambda other: ranks.get(other, len(ranks)))
            run_all([partial(ask, address) for address in others[:missing]], missing)
            view = self._mirror.view
            having &= view.servers.keys()


def _shortage(made: int, wanted: int, refusals: dict[str, TensordError]) -> TensordError:
    kinds = {type(error) for error in refusals.values()}
    causes = "; ".join(f"{address}: {error}" for address, error in refusals.items())
    return (kinds.pop() if len(kinds) == 1 else Unavailable)(
        f"only {made} of the {wanted} replicas could be made, so nothing was published. "
        f"{causes or 'Servers have left, or are draining'}"
    )
